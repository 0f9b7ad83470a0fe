"""The best moves of spaCy's NER and dependency parser through documents with nothing preset.

Tokens are numbered through a whole batch, in which `ends` says where each document stops.
"""

from typing import Any

import numpy

from oarlock.kernels import transitions
from oarlock.kernels.compiling import kernel, reads, several, writes

Array = Any
ENTITY_MOVES, ARC_MOVES = "BILUO", "SDLRB"
"""A move's kind is the place here of its name's first letter."""
_BEGIN, _INSIDE, _LAST, _UNIT, _OUTSIDE = range(5)
_SHIFT, _REDUCE, _LEFT, _RIGHT, _BREAK = range(5)
_WEIGHTS = several(reads(3), reads(1), reads(2), reads(1), reads(1, "boolean"))
_ROOM = several(writes(2, "int32"), reads(2), writes(2), writes(2, "uint8"), writes(2))
"""Together, these are the arguments of `transitions.score` for one state."""
_NUMBERS, _FOUND = reads(1, "int64"), writes(1, "int64")


@kernel(_WEIGHTS, _ROOM, *[_NUMBERS] * 5, _FOUND, _FOUND)
def recognise(
    weights: Any,
    room: Any,
    kinds: Array,
    labels: Array,
    ends: Array,
    starts: Array,
    is_space: Array,
    tags: Array,
    types: Array,
) -> None:
    """Sets spaCy's ENT_IOB and ENT_TYPE of the tokens in entities."""
    allowed, first = numpy.empty(5, numpy.int64), 0
    ids, scores = room[0][0], room[-1][0]
    for end in ends:
        opened, label = -1, 0
        for token in range(first, end):
            ids[0], ids[1], ids[2] = token, opened, token - 1 if opened >= 0 else -1
            transitions.score(*weights, *room)
            goes_on = token + 1 < end and starts[token + 1] != 1
            allowed[_OUTSIDE], allowed[_LAST] = opened < 0, opened >= 0
            allowed[_UNIT] = opened < 0 and not is_space[token]
            allowed[_BEGIN], allowed[_INSIDE] = allowed[_UNIT] and goes_on, opened >= 0 and goes_on
            best = -1
            for move, kind in enumerate(kinds):
                fits = kind == _OUTSIDE or (labels[move] == label if label else labels[move] != 0)
                if allowed[kind] and fits and (best < 0 or scores[move] > scores[best]):
                    best = move
            if best < 0:
                break
            if kinds[best] in (_BEGIN, _UNIT):
                opened, label = token, labels[best]
            if kinds[best] in (_LAST, _UNIT):
                for inside in range(opened, token + 1):
                    tags[inside], types[inside] = 3 if inside == opened else 1, label
                opened, label = -1, 0
        first = end


@kernel(_WEIGHTS, _ROOM, *[_NUMBERS] * 3, *[_FOUND] * 3)
def attach(
    weights: Any,
    room: Any,
    kinds: Array,
    labels: Array,
    ends: Array,
    starts: Array,
    heads: Array,
    deps: Array,
) -> None:
    """Sets the offset of its head, and its label, for each token but the roots."""
    allowed, first = numpy.empty(5, numpy.int64), 0
    ids, scores = room[0][0], room[-1][0]
    # The stack and the buffer rest on -1, which stands for a missing token and has no children.
    tables = numpy.empty((6, len(starts) + 3), numpy.int64)
    tables[:5], tables[5] = -1, 0
    stack, buffer, last_left, last_right, right_before, put_back = tables
    for end in ends:
        depth, waiting = 0, end - first
        for place in range(waiting):
            buffer[place + 2] = end - 1 - place
        while depth or waiting:
            top, front, second = stack[depth + 2], buffer[waiting + 1], buffer[waiting]
            ids[0], ids[1], ids[2], ids[3] = front, second, top, stack[depth + 1]
            ids[4], ids[5] = stack[depth], last_left[front]
            ids[6], ids[7] = last_left[top], last_right[top]
            transitions.score(*weights, *room)
            may_link = depth > 0 and waiting > 0 and starts[front] != 1
            allowed[_LEFT] = allowed[_RIGHT] = may_link
            allowed[_SHIFT] = depth == 0 or (may_link and waiting > 1 and not put_back[front])
            allowed[_REDUCE] = depth > (1 if waiting and starts[front] == -1 else 0)
            allowed[_BREAK] = waiting > 1 and second == front + 1 and starts[second] == 0
            best = -1
            for move, kind in enumerate(kinds):
                if allowed[kind] and (best < 0 or scores[move] > scores[best]):
                    best = move
            if best < 0:
                break
            kind = kinds[best]
            if kind == _BREAK:
                starts[second] = 1
            elif kind == _LEFT:
                if heads[top]:
                    last_right[top + heads[top]] = right_before[top]
                heads[top], deps[top], last_left[front] = front - top, labels[best], top
                put_back[front], depth = False, depth - 1
            elif kind == _REDUCE:
                if depth > 1 and not heads[top]:
                    put_back[top], buffer[waiting + 2], waiting = True, top, waiting + 1
                depth -= 1
            else:
                if kind == _RIGHT:
                    heads[front], deps[front] = top - front, labels[best]
                    right_before[front], last_right[top] = last_right[top], front
                stack[depth + 3], depth, waiting = front, depth + 1, waiting - 1
        first = end
