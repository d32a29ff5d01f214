"""Coverage-guided fuzzing of the parsers, with atheris. From the tests folder:

    python -m fuzz pickle -max_total_time=600

The targets are whole_file, pickle, safetensors_header, shard_index and gguf. Other arguments go to libFuzzer.
"""

import sys
import tempfile
import warnings
from pathlib import Path


def main():
    import atheris

    with atheris.instrument_imports(include=["torchstow"]):
        from fuzz.targets import TARGETS, seeds

    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    corpus = Path(tempfile.gettempdir(), f"torchstow-fuzz-{sys.argv[1]}")  # kept, so that runs add up
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds(sys.argv[1])):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = ["-timeout=20", "-rss_limit_mb=2048", f"-artifact_prefix={corpus}-", *sys.argv[2:]]

    def run(data):
        TARGETS[sys.argv[1]](data)

    atheris.Setup([sys.argv[0], str(corpus), *options], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
