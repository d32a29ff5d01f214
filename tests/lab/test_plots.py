import matplotlib.pyplot as plt

from torchstow import lab


def test_bars_run_top_down_when_two_charts_share_their_labels():
    figure, axes = lab.figure("Two bar charts.", ncols=2, sharey=True)
    for ax in axes:
        lab.bars(ax, {"first": 1, "second": 2}, xlabel="value")
    plt.close(figure)
    assert all(ax.yaxis_inverted() for ax in axes)
