"""The state of spaCy's dependency parser in one document, and its moves, for kernels.

A state is a table with a column for each token. Its last column stands for a missing token, -1.
"""

import numpy

from oarlock.accel.shared.kernels import INTEGER, Array, kernel, reads, writes

MOVES = "SDLRB"
"""A move's kind is the position of its name's first letter here."""
SHIFT, REDUCE, LEFT, RIGHT, BREAK = range(5)
STACK, BUFFER, LAST_LEFT, LAST_RIGHT, RIGHT_BEFORE = range(5)
"""These rows hold tokens. The stack and the buffer grow from the third column, and rest on -1."""
PUT_BACK, STARTS, HEADS, DEPS, PLACE, COUNTS = range(5, 11)
"""`STARTS` is spaCy's SENT_START, and `HEADS` its HEAD, which is an offset."""
IN_BUFFER, IN_STACK, DONE = range(3)
"""The values of `PLACE`."""
DEPTH, WAITING, LAST_BREAK = range(3)
"""The columns of `COUNTS`: the lengths of the stack and the buffer, and the furthest break."""
STATE, CHANGED_STATE = reads(2, "int64"), writes(2, "int64")


@kernel(reads(1, "int64"))
def new_state(starts: Array) -> Array:
    """Return the first state of a document whose tokens have these values of SENT_START."""
    state = numpy.empty((COUNTS + 1, len(starts) + 3), numpy.int64)
    for row in range(len(state)):
        for column in range(state.shape[1]):
            state[row, column] = -1 if row < PUT_BACK else 0
    for token in range(len(starts)):
        state[BUFFER, len(starts) + 1 - token] = token
        state[STARTS, token] = starts[token]
    state[COUNTS, WAITING] = len(starts)
    return state


@kernel(STATE, INTEGER, writes(1, "int32"), writes(1, "boolean"))
def look_at(state: Array, first: int, ids: Array, allowed: Array) -> None:
    """Fill in the tokens that the model reads, counted from `first`, and the kinds allowed."""
    depth, waiting = state[COUNTS, DEPTH], state[COUNTS, WAITING]
    top, front, second = state[STACK, depth + 1], state[BUFFER, waiting + 1], state[BUFFER, waiting]
    ids[0], ids[1], ids[2], ids[3] = front, second, top, state[STACK, depth]
    ids[4], ids[5] = state[STACK, max(depth - 1, 0)], state[LAST_LEFT, front]
    ids[6], ids[7] = state[LAST_LEFT, top], state[LAST_RIGHT, top]
    for slot in range(len(ids)):
        ids[slot] += first if ids[slot] >= 0 else 0
    may_link = depth > 0 and waiting > 0 and state[STARTS, front] != 1
    allowed[LEFT] = allowed[RIGHT] = may_link
    allowed[SHIFT] = depth == 0 or (may_link and waiting > 1 and not state[PUT_BACK, front])
    allowed[REDUCE] = depth > (1 if waiting and state[STARTS, front] == -1 else 0)
    allowed[BREAK] = waiting > 1 and second == front + 1 and state[STARTS, second] == 0


@kernel(CHANGED_STATE, INTEGER, INTEGER)
def take(state: Array, kind: int, label: int) -> bool:
    """Take a move, and say whether the document needs more."""
    depth, waiting = state[COUNTS, DEPTH], state[COUNTS, WAITING]
    top, front = state[STACK, depth + 1], state[BUFFER, waiting + 1]
    if kind == BREAK:
        state[STARTS, front + 1] = 1
        state[COUNTS, LAST_BREAK] = max(state[COUNTS, LAST_BREAK], front + 1)
    elif kind == LEFT:
        if state[HEADS, top]:
            state[LAST_RIGHT, top + state[HEADS, top]] = state[RIGHT_BEFORE, top]
        state[HEADS, top], state[DEPS, top], state[LAST_LEFT, front] = front - top, label, top
        state[PUT_BACK, front], state[PLACE, top], depth = 0, DONE, depth - 1
    elif kind == REDUCE:
        state[PLACE, top] = DONE
        if depth > 1 and not state[HEADS, top]:
            state[PUT_BACK, top], state[PLACE, top] = 1, IN_BUFFER
            state[BUFFER, waiting + 2], waiting = top, waiting + 1
        depth -= 1
    else:
        if kind == RIGHT:
            state[HEADS, front], state[DEPS, front] = top - front, label
            state[RIGHT_BEFORE, front], state[LAST_RIGHT, top] = state[LAST_RIGHT, top], front
        state[STACK, depth + 2], state[PLACE, front] = front, IN_STACK
        depth, waiting = depth + 1, waiting - 1
    state[COUNTS, DEPTH], state[COUNTS, WAITING] = depth, waiting
    return depth + waiting > 0


@kernel(reads(1), reads(1, "int64"), reads(1, "boolean"))
def best_move(scores: Array, kinds: Array, allowed: Array) -> int:
    """Return the allowed move with the highest score. One is allowed in every state."""
    best = -1
    for move, kind in enumerate(kinds):
        if allowed[kind] and (best < 0 or scores[move] > scores[best]):
            best = move
    return best
