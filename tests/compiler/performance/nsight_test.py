"""The benchmark's reading of Nsight Compute's output."""

from tritonkit.tools.bench.nsight import parse_counters

OUTPUT = """==PROF== Connected to process 1
"ID","Kernel Name","l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum","l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum"
"","","sector","sector"
"0","add","1,024","512"
"1","scale","n/a","8"
"""


def test_loads_and_stores_are_summed_for_each_launch():
    assert [counts["sectors"] for counts in parse_counters(OUTPUT)] == [1536, 8]
