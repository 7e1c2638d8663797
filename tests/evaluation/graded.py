from rlmath.evaluation.samples import GradedSample
from rlmath.verify import verify


def grade(index, gold, answers, question=None, working="", **columns):
    """One problem's samples. An answer of None is a response that gives none."""
    samples = []
    for number, answer in enumerate(answers):
        response = working + ("Hmm" if answer is None else f"\\boxed{{{answer}}}")
        verdict = verify(response=response, gold=gold)
        texts = (question or f"Problem {index}", gold, response, verdict.answer)
        samples.append(
            GradedSample(index, number, *texts, bool(verdict), str(verdict.reason), 5, False, **columns)
        )
    return samples
