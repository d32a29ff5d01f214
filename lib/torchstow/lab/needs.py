"""Say at the top of a tutorial what it needs beyond torch and Torchstow."""

import importlib.util
import logging


class Unavailable(RuntimeError):
    """A tutorial needs a package or a download that this machine does not have."""


def _is_news(record: logging.LogRecord) -> bool:
    """transformers imports torchao if it is there, which then logs its GPU libraries and its deprecations."""
    message = record.getMessage()
    return not message.startswith("Failed to load") and "register_constant() on Enum" not in message


def require(*packages: str, hub: str | None = None) -> None:
    """Check that ``packages`` are installed and that the model ``hub`` is cached or can be fetched.

    Give literal strings: the site reads this call from a tutorial's source, and marks the page as
    not run when it fails. Call it before importing them, as it also silences torchao's start-up messages.

    Raises:
        Unavailable: naming what is missing.
    """
    for logger in ("torchao", "torch.utils._pytree"):
        logging.getLogger(logger).addFilter(_is_news)
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise Unavailable(f"The package {package} is not installed.")
    if hub is None:
        return
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "model.safetensors"):
            hf_hub_download(hub, name)
    except Exception as error:  # the client raises its own errors, its HTTP library's, and OSError
        raise Unavailable(
            f"The model {hub} is not cached and could not be fetched from the Hugging Face Hub."
        ) from error
