"""What newcomers ask, in their own words, and the pages that answer each. They are model-written."""

QUESTIONS = {
    "save and load a model": ["tutorials/plot_00_first_model"],
    "continue training where I left off": ["tutorials/plot_18_resume", "howto/resume"],
    "calculator": ["playground"],
    "inspector": ["playground"],
    "how do I make my model file smaller?": ["howto/smaller"],
    "my model is too big for my RAM": ["howto/big"],
    "is it safe to open a .pt file from the internet": ["howto/strangers", "tutorials/plot_09_untrusted"],
    "load a GPU checkpoint on a laptop without cuda": ["tutorials/plot_25_devices", "guide/devices"],
    "use pretrained weights with a different number of classes": [
        "howto/finetune",
        "tutorials/plot_19_finetune",
    ],
    "convert pth to safetensors": ["tutorials/plot_11_convert"],
    "what does quantization mean": ["tutorials/plot_17_quantization"],
    "run my model on a phone": ["tutorials/plot_14_deploy", "howto/ship"],
    "save checkpoints to s3": ["howto/remote"],
    "saving with multiple gpus": ["tutorials/plot_15_distributed", "guide/distributed"],
    "checkpoint got corrupted when the job was killed": ["tutorials/plot_10_crashes"],
    "saving slows down my training loop": ["tutorials/plot_20_background"],
    "merge a lora adapter": ["tutorials/plot_22_lora"],
    "upload my model to hugging face": ["tutorials/plot_21_share", "howto/ship"],
    "fp16 or bf16, which should I use": ["tutorials/plot_05_dtype", "guide/choosing"],
    "open an old torchscript model": ["tutorials/plot_16_versions"],
}
