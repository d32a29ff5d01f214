"""``RandomState``."""

from typing import Any

import torch

from torchstow.checkpoint.generators import GLOBAL, get_state, set_state
from torchstow.distributed.collectives import rank_and_count
from torchstow.errors import warn


def _accelerator() -> tuple[str, Any]:
    """The name and module of this machine's accelerator, such as ``torch.cuda``, if it has one."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return (device.type, torch.get_device_module(device)) if device else ("", None)


class RandomState:
    """Stands for the global random generators: those of Python, NumPy, torch and each accelerator.

    It holds nothing itself. Saving it takes the generators' state at that moment, and :func:`restore` puts
    that back. A generator that you made yourself goes into the saved dict beside it.

    >>> state = {"rng": stow.RandomState()}
    >>> stow.save(state, "run.pt")
    >>> first = torch.rand(3)
    >>> stow.restore(state, "run.pt")
    >>> torch.equal(torch.rand(3), first)
    True
    """

    def __repr__(self) -> str:
        return "RandomState()"

    def state_dict(self) -> dict[str, Any]:
        """The generators' present state, as tensors and plain values."""
        name, module = _accelerator()
        # Asking one that nothing has used yet would start it, which takes time and its memory.
        in_use = module is not None and getattr(module, "is_initialized", lambda: True)()
        devices = range(module.device_count() if in_use else 0)
        return {
            "rank": rank_and_count()[0],
            **{library: get_state(generator) for library, generator in GLOBAL.items()},
            "accelerators": {name: [module.get_rng_state(device) for device in devices]} if in_use else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators. Another rank's state is not taken, since all would then draw the same."""
        rank, count = rank_and_count()
        if count > 1 and state["rank"] != rank:
            warn(
                f"The saved random state is that of rank {state['rank']}, so rank {rank} keeps its own, and "
                "the run will not repeat exactly. To save every rank's, call Run.save on all of them."
            )
            return
        for library, generator in GLOBAL.items():
            set_state(generator, state[library])
        own, module = _accelerator()
        for name, devices in state["accelerators"].items():
            present = module.device_count() if name == own else 0
            if present and hasattr(module, "init"):
                # Until it starts, CUDA queues the state, and then applies any earlier manual_seed over it.
                module.init()
            for device, saved in enumerate(devices[:present]):
                module.set_rng_state(saved.cpu().clone(), device)
            if len(devices) > present:
                warn(
                    f"The random state of {len(devices)} {name} devices was saved, and this machine has "
                    f"{present}. Random numbers on the others will differ from the saved run's."
                )
