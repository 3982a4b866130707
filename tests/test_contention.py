"""OpenMP's threads stop spinning while the cores are contended."""

import sys

import pytest
from helpers import wait_for_exit

SCRIPT = """
import os, time, torch
from digits.speed import contention

def measure_spinning():
    '''The CPU time that the idle worker uses after each of some parallel regions.'''
    start = time.process_time()
    for _ in range(30):
        values.add_(1)
        time.sleep(0.01)
    return time.process_time() - start

torch.set_num_threads(2)
values, delay_rate = torch.zeros(100_000), 0
contention._read_total_delay = lambda: delay_rate * time.monotonic()
with contention.yield_contended_cores():
    idle = measure_spinning()
    delay_rate = 1
    time.sleep(1)
    contended = measure_spinning()
    delay_rate = 0
    time.sleep(2)
    print(idle / contended, measure_spinning() / contended)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_spinning_stops_under_contention_and_resumes(spawn_process):
    output = wait_for_exit(spawn_process(sys.executable, "-c", SCRIPT))
    assert min(map(float, output.split())) > 2
