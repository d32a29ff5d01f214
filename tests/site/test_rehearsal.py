"""The checks that play a lesson's reader: each must notice the fault that it is there for."""

import sys

import pytest

from stowsite import lessons, rehearsal

LESSON = '''"""
A title
=======

Summary.

.. lesson::
   :track: start
   :order: 1
   :seconds: 5
"""

# %%

from torchstow import lab

size = 2  # try 1 or 3
seen = []

@lab.checker
def check(double, *, seen):
    if not double(size)[0] == 2 * size:
        raise AssertionError("Twice as much.")

# %% plot

drawn = size

# %% checks

assert drawn == 2, "ours"
checked = True

# %%

print(6 // size)

# %% exercise

from __main__ import check

def double(x):
    raise NotImplementedError

check(double, seen=seen)

# %% solution

def double(x):
    return [2 * x]

check(double, seen=seen)

# %% trials

wrong = {"Twice": lambda x: [x]}
'''


@pytest.fixture
def rehearse(tmp_path, monkeypatch, capsys):
    def rehearse(old="", new="", *options):
        """Run the lesson with one change, and give its faults."""
        assert old in LESSON
        (script := tmp_path / "plot_a.py").write_text(LESSON.replace(old, new))
        monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        monkeypatch.setattr(sys, "argv", ["rehearsal", str(script), *options])
        failed, faults = rehearsal.main(), capsys.readouterr().err
        assert failed == bool(faults)
        return faults

    return rehearse


def test_a_sound_lesson_has_no_faults(rehearse):
    assert not rehearse()
    assert not rehearse("", "", "--invited")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("6 // size", "drawn"),
        ("6 // size", "checked"),
        ("drawn = size", "drawn = size = 3 - 1.0"),
        ("# %%\n\nprint(6 // size)", "# %% plot\n\nprint(checked)"),
        ("[2 * x]", "[drawn * x]"),
    ],
)
def test_code_that_needs_a_fold_fails(rehearse, old, new):
    with pytest.raises(NameError, match="which a reader may skip"):
        rehearse(old, new)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("from __main__ import check", "", "must import its check"),
        ("raise NotImplementedError", "return [2 * x]", "must say 'Not answered yet.'"),
        ("== 2 * size", "> 0", "must say 'Twice', and said: Correct."),
        ('wrong = {"Twice": lambda x: [x]}', "wrong = {}", "the trials need `wrong`"),
        ("lambda x: [x]}", "lambda x: [x]}\nright = [lambda x: [3.99]]", "must say 'Correct.'"),
        ('much.")', 'much.")\n    seen += [1]\n    1 / (2 - len(seen))', "must say 'Correct.'"),
    ],
)
def test_a_poor_exercise_is_noticed(rehearse, old, new, fault):
    assert fault in rehearse(old, new)


def test_a_check_whose_traceback_shows_its_source_is_noticed(rehearse):
    unguarded = "def check(double, *, seen):\n    if double.__name__ == 'double':\n        return\n"
    assert "gives the answer away" in rehearse("@lab.checker\ndef check(double, *, seen):\n", unguarded)


@pytest.mark.parametrize("offer", ["0", "0 or 3", "1 or 0"])
def test_an_invited_value_that_breaks_the_lesson_is_noticed(rehearse, offer):
    with pytest.raises(ZeroDivisionError):
        rehearse("1 or 3", offer, "--invited")


def test_a_first_cell_that_undoes_the_later_ones_is_noticed(rehearse):
    old = LESSON[LESSON.index("print(6") : LESSON.index("return [2 * x]") + len("return [2 * x]")]
    new = old.replace("print(6 // size)", "seen.append(2)").replace("[2 * x]", "[seen[0] * x]")
    assert not rehearse(old, new)
    with pytest.raises(IndexError):
        rehearse(old, new, "--invited")


def test_an_invitation_may_hold_any_expression():
    code = 'a = 1\nq = "x"  # try "this or that" or f(1, 2)\n'
    assert lessons.accept_invitations(code, 0) == "a = 1\nq = 'this or that'\n"
    assert lessons.accept_invitations(code, -1) == "a = 1\nq = f(1, 2)\n"
