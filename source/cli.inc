``torchstow``, or ``python -m torchstow``, has five commands. Each takes a file in any format that
:func:`torchstow.load` reads, a folder, a shard index or a :doc:`URL </howto/remote>`. Each has ``--help`` and ``--json``. Long work
shows a progress bar on a terminal. A URL's password and query are masked in all that is printed.

.. code-block:: bash

    torchstow inspect last.ckpt
    torchstow verify runs/*.ckpt
    torchstow convert last.ckpt model.safetensors --key model --dtype bf16
    torchstow diff last.ckpt model.safetensors --first-key model --ignore-dtype --rtol 0.01
    torchstow chat my-model/

The examples below call the same entry point from Python, on this file:

.. run::

    import contextlib, shlex, sys
    import torch
    from torchstow.cli import main

    def torchstow(line):
        with contextlib.redirect_stderr(sys.stdout):
            print("exit code", main(shlex.split(line)))

    torch.manual_seed(0)
    torch.save({"model": torch.nn.Linear(64, 32).state_dict(), "epoch": 3}, "last.ckpt")

inspect
-------

It lists the first 100 tensors, or with ``--all`` every one. ``--json`` prints the attributes of
:class:`torchstow.Report`.

.. claim:: The inspect command reports a file's format, tensors, memory, waste and plain values.

    >>> torchstow("inspect last.ckpt")  # doctest: +NORMALIZE_WHITESPACE
    last.ckpt
      format     zip, ... KiB
      tensors    2, with 2,080 values
      dtypes     float32 (8.1 KiB)
      memory     8.1 KiB; all can be mapped
      wasted     0 B
      checksums  yes
      devices    cpu
      values     epoch=3
    <BLANKLINE>
      tensor        dtype    shape        size  notes
      model.weight  float32  [32, 64]  8.0 KiB
      model.bias    float32  [32]        128 B
    exit code 0

verify
------

A checksum finds accidents. It is no signature: whoever changes a file on purpose can change its checksums.

.. claim:: The verify command tells good files from those that have no checksums, and exits with the worst result.

    >>> torch.save(torch.ones(4), "old.pt", _use_new_zipfile_serialization=False)
    >>> torchstow("verify last.ckpt old.pt")
    last.ckpt: good; 8.1 KiB of tensors match their checksums
    old.pt: unverifiable; its structure is sound, but 16 B of tensors have no checksum
    exit code 4

convert
-------

A target that ends in ``.safetensors`` or :doc:`.gguf </guide/gguf>` gets that format, a folder gets
``model.safetensors``, and any other name gets PyTorch's zip format. End a new folder's name in ``/``. From
:ref:`a model's folder <model-folders>` or a GGUF file you needn't.

.. list-table::
    :header-rows: 1

    * - Option
      - Meaning
    * - ``--key KEY``
      - Keep only this part: a key, a dotted path such as ``ema.model``, or a prefix to strip.
    * - ``--dtype DTYPE``
      - Cast floats to ``float32``, ``bfloat16``, ``float16`` or ``float64``. ``bf16`` and the like work too.
        For ``float16``, BatchNorm layers and an optimizer's state stay in ``float32``.
    * - ``--max-shard-size SIZE``
      - Split the target. ``5GB`` counts in thousands, ``500MiB`` in 1024s. Without it, shards are merged.
    * - ``--bits N``
      - Quantize to 1 to 8 bits. Embeddings, heads and convolutions get 8, unless ``--layer`` names them. Weights that
        are quantized already can be taken to fewer bits.
    * - ``--size SIZE``
      - For a language model, in place of ``--bits``: the most that its weights' file may take, such as ``90MB``.
        It finds each layer's bits with :func:`torchstow.hf.shrink_`, and prints what that cost.
    * - ``--group-size N``
      - Weights that share a scale: 32 unless given, or ``channel``.
    * - ``--zero-point``
      - Give each group a zero point.
    * - ``--rotate``
      - For a language model's folder: calibrate and rotate, for far less error. It takes minutes.
    * - ``--calibration FILE``, ``--no-calibration``
      - The text to :ref:`calibrate <calibrating>` on, or none.
    * - ``--dequantize``
      - Write quantized weights as floats.
    * - ``--layer PATTERN=BITS``
      - Other bits, or ``float``, for the layers whose names match. Can be repeated.

.. claim:: The convert command picks, quantizes and changes format in one pass.

    >>> torchstow("convert last.ckpt small.safetensors --key model --bits 4")
    small.safetensors: safetensors, 2 tensors, ... KiB
    exit code 0

.. _model-folders:

A model's folder
~~~~~~~~~~~~~~~~

A source that has a ``config.json`` or an ``adapter_config.json``, such as ``hf://owner/name``, converts to a
folder, unless the target's name ends as a checkpoint's does. The config then names the new dtype and bits.

The model's own files go along, with their permissions: its configs, tokenizer, chat templates, README and
licence, and the Python files that its config names. No other file is copied. A warning names those that
stayed behind, except for pictures, a trainer's logs and the weights in other formats.

.. claim:: Only the model's own files are copied.

    >>> import pathlib
    >>> torchstow("convert last.ckpt my-model/ --key model")
    my-model...model.safetensors: safetensors, 2 tensors, ... KiB
    exit code 0
    >>> for name in ("config.json", "tokenizer.json", "credentials.json"):
    ...     _ = pathlib.Path("my-model", name).write_text("{}")
    >>> torchstow("convert my-model public")
    torchstow: warning: 'credentials.json' stayed behind in my-model...
    exit code 0
    >>> sorted(file.name for file in pathlib.Path("public").iterdir())
    ['config.json', 'model.safetensors', 'tokenizer.json']

.. claim:: A folder that holds another model is refused, and so is a target that would break a set of shards.

    >>> _ = pathlib.Path("public/config.json").write_text('{"hidden_size": 8}')
    >>> torchstow("convert my-model public")
    torchstow: public holds another model: its 'config.json' would not match...
    exit code 5
    >>> torchstow("convert my-model parts --max-shard-size 8kB")
    torchstow: warning: ...
    exit code 0
    >>> torchstow("convert parts/model-00001-of-00002.safetensors parts/model.safetensors")
    torchstow: ...would break the sharded checkpoint that is there...
    exit code 5

.. _calibrating:

Calibrating a language model
~~~~~~~~~~~~~~~~~~~~~~~~~~~~

.. code-block:: bash

    torchstow convert hf://HuggingFaceTB/SmolLM2-135M-Instruct small/ --size 90MB
    torchstow convert hf://HuggingFaceTB/SmolLM2-135M-Instruct model.gguf --bits 4 --calibration my-text.txt

``--size``, ``--rotate``, ``--calibration`` and a GGUF target under 8 bits fit the rounding to what the model computes
on some text. That needs the whole float model in memory, and minutes even for a small one. The model writes the text
itself, unless ``--calibration`` names a file of plain UTF-8 text. A few thousand tokens are taken from all over that
file; if it has fewer, the model writes the rest. ``--no-calibration`` only rounds, in seconds and with more error.

diff
----

Values agree if they are within ``--atol`` plus ``--rtol`` times the first one; both are 0 unless given.
``--ignore-dtype`` compares only the values of tensors whose dtype or quantization differs. ``--first-key``
and ``--second-key`` pick a part of either file.

.. claim:: The diff command compares keys, dtypes and values across formats, and exits with 1 if they differ.

    >>> torchstow("diff last.ckpt small.safetensors --first-key model")
    dtype   weight: float32 against float32 (4-bit, group 32)
    value   weight: ... of 2,048 values differ, by at most 0.0...
    2 differences
    exit code 1
    >>> torchstow("diff last.ckpt small.safetensors --first-key model --ignore-dtype --atol 0.02")
    no differences
    exit code 0

chat
----

.. code-block:: bash

    torchstow chat small/
    torchstow chat model.gguf --system "Answer in one sentence."
    torchstow chat HuggingFaceTB/SmolLM2-135M-Instruct --bits 8

It takes a model's folder, a GGUF file or a name on the Hub, and runs it on the CPU with :class:`torchstow.Decoder`.
Each line is a message. Ctrl-C stops an answer, and at the prompt it ends the chat. ``/new`` forgets the conversation.

.. list-table::
    :header-rows: 1

    * - Option
      - Meaning
    * - ``--system TEXT``
      - An instruction that comes before the conversation.
    * - ``--bits N``
      - Quantize float weights as they are loaded, so that they run on Torchstow's kernels. Weights of a type that
        has no kernel, such as ``Q4_K`` or NF4, get 8 bits unasked.
    * - ``--temperature T``, ``--seed N``
      - How to sample. By default, as the model's ``generation_config.json`` says, or else at 0.7.
    * - ``--max-new-tokens N``
      - The longest answer.
    * - ``--json``
      - Print the conversation at its end, and nothing before.

Exit codes
----------

==== ==========================================================================================
0    Success; for ``diff``, no difference.
1    ``diff`` found differences.
2    The command line is wrong.
3    A file is damaged.
4    ``verify`` found no damage, but a file has no checksums.
5    Refused: not a checkpoint, no such key, or a value that the target cannot hold.
6    A file is missing, or the system refused: permissions, disk space, memory.
70   An unexpected error. Its traceback is printed.
130  Interrupted, by Ctrl-C, Ctrl-Break or ``SIGTERM``. An existing target is whole.
141  The reader of the output went away, as after ``| head``.
==== ==========================================================================================

.. claim:: Bad input gets one line that says what the file is and what to do.

    >>> _ = open("model.bin", "wb", buffering=0).write(b"version https://git-lfs.github.com/spec/v1\n")
    >>> torchstow("inspect model.bin")
    torchstow: model.bin: The file is a Git LFS pointer, not the weights that it points to. Run `git lfs pull`, or download the file itself.
    exit code 5

Limits on reading
-----------------

These hold for the library too. They bound the memory and the depth that a small file can ask for. A file
made for the purpose can still be slow to open, so a service should also set a time limit.

=============================== ===============================================================
Header, in any format           512 MiB; a million tensors take about 100 MiB of JSON
Tensors in one file             4,000,000
Tensors and settings in GGUF    100,000, with 4,000,000 values in the settings
Dimensions of a tensor          64
Nesting                         200 levels
Classes that a pickle names     10,000
Entries of one tuple, unfolded  10,000,000; 1,000,000 in an object's arguments
Entries in repeated branches    2,000,000, wherever each path gets a name, as in ``inspect``
Decompressed data               1 GiB, or 100 times the file if that is more
Decompressed header             16 MiB, or 100 times its stored size if that is more
=============================== ===============================================================

.. claim:: A file past a limit is refused with the limit that it passed.

    >>> tree = []
    >>> for _ in range(250):
    ...     tree = [tree]
    >>> torch.save(tree, "deep.pt")
    >>> torchstow("inspect deep.pt")
    torchstow: deep.pt: The tree is nested past the limit of 200 levels. Flatten it.
    exit code 5
