"""Reading the log-probabilities in a reply of /v1/completions, in llama.cpp's shape or in vLLM's and OpenAI's."""

import math
import re
from typing import Any

from lmcheck.ports.interfaces import Step, Token

_TOKEN_ID = re.compile(r"token_id:(\d+)")


class Malformed(Exception):
    pass


def steps_of(reply: Any) -> list[Step] | None:
    """None if the reply is sound but holds no log-probabilities."""
    try:
        found = reply["choices"][0].get("logprobs")
        if found is None:
            return None
        if found.get("content") is not None:
            return [_listed(entry) for entry in found["content"]]
        columns = zip(found["tokens"], found["token_logprobs"], found["top_logprobs"], strict=True)
        return [
            Step(_named(token), _number(value), {_named(k): _number(v) for k, v in (top or {}).items()})
            for token, value, top in columns
        ]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise Malformed(reason) from None


def _listed(entry: dict[str, Any]) -> Step:
    top = {_identified(each): _number(each["logprob"]) for each in entry["top_logprobs"]}
    return Step(_identified(entry), _number(entry["logprob"]), top)


def _identified(entry: dict[str, Any]) -> Token:
    if "id" not in entry:
        return _named(entry["token"])
    if type(entry["id"]) is not int or entry["id"] < 0:
        raise ValueError("a token's id is not a whole number")
    return entry["id"]


def _named(text: str) -> Token:
    match = _TOKEN_ID.fullmatch(text)
    return int(match[1]) if match else text


def _number(value: Any) -> float:
    """JSON has no NaN, so llama.cpp writes it as null."""
    if value is None:
        return math.nan
    if type(value) not in (int, float):
        raise ValueError("a log-probability is not a number")
    return float(value)
