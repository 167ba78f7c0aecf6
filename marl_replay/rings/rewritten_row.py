"""The old values of the one row that is being rewritten in a lane. They are kept in the lane's stage."""

from marl_replay.kernels import address_of, helper, memcpy
from marl_replay.rings.index import agent_of, count_of, lane_of
from marl_replay.rings.rows import RingArrays, position_of
from marl_replay.schema import WITH_STEP


@helper
def move_step_values(rings: RingArrays, index: int, to_stage: bool) -> None:
    """Copy a row's header, action and extras to the stage, or back. The header lies where a write has its operation."""
    lanes, agents = rings.cursors.shape
    lane = lane_of(index, lanes)
    agent = agent_of(index, agents, lanes)
    position = position_of(rings.cursors[lane, agent], rings.ring_size, count_of(index, agents, lanes))
    for number in range(rings.columns.shape[1]):
        column = rings.columns[agent, number]
        if number == 0 or column.role == WITH_STEP:
            row = column.address + position * column.stride
            stage = address_of(rings.stage[lane]) + column.pending_offset
            memcpy(stage if to_stage else row, row if to_stage else stage, column.nbytes)
