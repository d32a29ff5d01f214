.. _fragile-figures:

Fragile weights
---------------

.. code-block:: bash

   python -m benchmarks.fragile   # needs espeak-ng

Each model is quantized without data. "Bare config" is ``IntxConfig(bits)``, which :ref:`spares some weights
<fragile-weights>`, and "One width" is ``{"**": IntxConfig(bits)}``. Sizes count the weights of two or more
dimensions.

.. results:: fragile
   :caption: What sparing fragile weights saves, and what it costs

KL is from float32, on the text of :ref:`the section above <quality>`. SmolLM2 is the Instruct model. Whisper hears 12
passages of that text, about 600 words, in Piper's synthetic voice, so one word is 0.2%. The pictures are random parts
of five photos from scikit-image: 40 for ResNet-50, and 10 for DINOv2, whose cosine is that of its pooled output. The rules
were chosen on some of these same inputs. DINOv2 gains little, as its loss is spread over all its layers: give it more bits,
or use :func:`~torchstow.shrink_`.

.. _convolution-figures:

Convolutions and recurrent layers
---------------------------------

.. code-block:: bash

   python -m benchmarks.convolutions

These unpack their weights at each call, and compute in float32. On a tiny input, a convolution multiplies by its
packed weight instead, as a ``weight_only`` linear layer does. The input here is one sample, so nothing shares the cost of
unpacking. A figure is the median, over interleaved rounds on two threads, of float32's time over ours.

.. results:: convolutions
   :caption: Speed in groups of 32, as a share of float32's

Unpacking costs most where a weight is used least: on the smallest images, and in a recurrent layer that is called for
one step at a time.
