"""Two torch modules as functions, with their shared weights among the arguments."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lmcheck.adapters.bridges import as_numpy
from lmcheck.adapters.extras import optional
from lmcheck.core.errors import UsageError
from lmcheck.core.trees import leaves
from lmcheck.inputs.specs import Fixed

#: The buffers include the parameters that the reference has frozen.
PARAMETERS, BUFFERS = "parameters", "buffers"


@dataclass
class Pair:
    function: Callable[..., Any]
    reference: Callable[..., Any]
    weights: dict[str, Fixed]

    def without_weights(self, accepts: Callable[..., Any]) -> Callable[..., Any]:
        def called(*arguments: Any, **keywords: Any) -> Any:
            return accepts(
                *arguments[:-2], **{name: v for name, v in keywords.items() if name not in self.weights}
            )

        return called


def is_module(value: object) -> bool:
    return hasattr(value, "state_dict") and not isinstance(value, type)


def share_weights(function: Any, reference: Any) -> bool:
    return (
        is_module(function) and is_module(reference) and _state(function).keys() == _state(reference).keys()
    )


def paired(function: Any, reference: Any, names: list[str], *, cast: bool) -> Pair:
    """Modules with the same keys get the reference's weights. Otherwise each keeps its own."""
    if not share_weights(function, reference):
        first, second = (
            _called(each, None, cast) if is_module(each) else each for each in (function, reference)
        )
        return Pair(first, second, {})
    if clash := {PARAMETERS, BUFFERS} & set(names):
        raise UsageError(f"A module's weights go by the name `{min(clash)}`, so no input can have it.")
    state, theirs = _state(reference), _state(function)
    if odd := [key for key in state if state[key].shape != theirs[key].shape]:
        raise UsageError(
            f"The two modules cannot share their weights: {odd[0]} has the shape {tuple(theirs[odd[0]].shape)}, "
            f"and in the reference {tuple(state[odd[0]].shape)}."
        )
    # A tied weight is given once, under its first name.
    earliest = {id(tensor): key for key, tensor in reversed(state.items())}
    ties = {key: earliest[id(tensor)] for key, tensor in state.items()}
    trained = {key: as_numpy(state[key]) for key in dict.fromkeys(ties.values()) if state[key].requires_grad}
    others = {key: as_numpy(state[key]) for key in dict.fromkeys(ties.values()) if key not in trained}
    weights = {PARAMETERS: Fixed(trained, True, cast, weights=True), BUFFERS: Fixed(others, False, cast)}
    return Pair(_called(function, ties, cast), _called(reference, ties, cast), weights)


def _state(module: Any) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    return {_plain(key): tensor for key, tensor in state.items() if hasattr(tensor, "detach")}


def _plain(key: str) -> str:
    """torch.compile puts a level of its own into each key."""
    return key.replace("_orig_mod.", "")


def _called(module: Any, ties: dict[str, str] | None, cast: bool) -> Callable[..., Any]:
    """`ties` names the given tensor for each key of the module, if weights are given."""
    torch, own = optional("torch"), copy.deepcopy(module)
    tensors = dict(
        [*own.named_parameters(remove_duplicate=False), *own.named_buffers(remove_duplicate=False)]
    )

    def call(*arguments: Any, **keywords: Any) -> Any:
        given: dict[str, Any] = {}
        if ties is not None:
            shared = (keywords.pop(PARAMETERS), keywords.pop(BUFFERS)) if keywords else arguments[-2:]
            given, arguments = shared[0] | shared[1], arguments[:-2]
        found = [leaf for leaf in leaves([given, arguments, keywords]).values() if torch.is_tensor(leaf)]
        dtype = next((tensor.dtype for tensor in found if tensor.is_floating_point()), None)
        state = {}
        for key, tensor in tensors.items():
            if (name := (ties or {}).get(_plain(key))) is not None:
                # A weight that this module has frozen gets no gradient.
                state[key] = given[name] if tensor.requires_grad else given[name].detach()
            else:
                state[key] = tensor.detach().to(found[0].device if found else tensor.device, copy=True)
                if cast and dtype is not None and tensor.is_floating_point():
                    state[key] = state[key].to(dtype)
        return torch.func.functional_call(own, state, arguments, keywords, tie_weights=False)

    return call
