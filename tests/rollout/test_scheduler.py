import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmath.model.cache import PAGE_SIZE
from rlmath.rollout.capacity import Capacity, prompt_pages, sample_pages
from rlmath.rollout.interface import Request
from rlmath.rollout.scheduler import Scheduler

LIMIT = 6 * PAGE_SIZE
REQUESTS = st.lists(st.tuples(st.integers(1, 200), st.integers(1, 4)), min_size=1, max_size=6)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(REQUESTS, st.integers(1, 9), st.integers(1, 3), st.integers(0, 20), st.integers(0, 40), st.randoms())
def test_every_sample_finishes_and_no_page_has_two_owners(shapes, running, waiting, spare, host, random):
    requests = [Request([0] * length, samples, ()) for length, samples in shapes]
    pages = max(map(prompt_pages, requests)) + sample_pages(LIMIT) + spare
    scheduler, ages, lengths = Scheduler(requests, Capacity(running, waiting, pages, host), LIMIT), {}, {}
    # A step here is a page of tokens, and even one sample at a time would need fewer.
    for _ in range(400):
        scheduler.samples_to_resume()
        while (scheduler.groups_to_prefill(), started := scheduler.samples_to_start())[1]:
            for sample in started:
                ages[sample.slot], lengths[sample.slot] = 0, random.randint(1, 6) * PAGE_SIZE
        slots = np.fromiter(scheduler.running, np.int64)
        positions = [len(s.group.request.prompt) - 1 + ages[s.slot] for s in scheduler.running.values()]
        scheduler.grow(slots, np.array(positions, np.int64))

        live = [g for g in scheduler.groups if len(g.rollouts) < g.request.samples]
        owned = [page for group in live for page in group.pages]
        owned += [page for sample in scheduler.running.values() for page in scheduler.own_pages(sample)]
        assert len(owned) == len(set(owned) & set(range(1, pages + 1)))
        assert sum(len(scheduler.own_pages(s)) for s in scheduler.parked.values()) <= host + sample_pages(
            LIMIT
        )
        for sample in list(scheduler.running.values()):
            position = len(sample.group.request.prompt) - 1 + ages[sample.slot]
            assert position // PAGE_SIZE < len(sample.group.pages) - 1 + len(scheduler.own_pages(sample))
            ages[sample.slot] += PAGE_SIZE
            if ages[sample.slot] == lengths[sample.slot]:
                scheduler.finish(sample, None)
        if scheduler.done:
            break
    assert [len(group.rollouts) for group in scheduler.groups] == [samples for _, samples in shapes]
