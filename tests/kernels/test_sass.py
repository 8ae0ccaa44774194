"""The counter behind `benchmarks/kernel_instructions.py`."""

import pytest

pytest.importorskip("triton")

from kernel_tools.sass import executed

LOOP = """
.L_x_1:
        /*0020*/              @!P0 LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0030*/                   MUFU.EX2 R4, R4 ;
        /*0040*/               @P1 BRA `(.L_x_1) ;
"""
KERNEL = """
        /*0000*/               @P0 EXIT ;
        /*0010*/              @!P1 BRA `(.L_x_0) ;
{}
.L_x_0:
        /*0050*/                   EXIT ;
        /*0060*/                   RET.REL.NODEC R2 `(kernel) ;
.L_x_2:
        /*0070*/                   BRA `(.L_x_2);
"""


def test_a_loop_counts_by_its_trips_and_nothing_after_the_exit_counts():
    counts = executed(KERNEL.format(LOOP), trips=5)
    assert counts == {"EXIT": 2, "BRA": 1 + 5, "LDG.E.128": 5, "MUFU.EX2": 5}


def test_two_loops_are_refused():
    with pytest.raises(ValueError, match="2 loops"):
        executed(KERNEL.format(LOOP * 2), trips=5)
