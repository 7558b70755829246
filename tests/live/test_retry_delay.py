from itertools import pairwise

from tests.files.conftest import running_site


def test_the_delay_doubles_and_outlasts_a_restart(tmp_path):
    with running_site(tmp_path) as site:
        failing = {"command": ["sh", "-c", "date +%s.%N; false"], "retries": 2}
        patient = site.client.submit(**failing, retry_delay="1h")
        site.until(lambda: "retry delay ends at" in site.status(patient))
        status = site.status(patient)
        site.kill()
        site.start()

        quick = site.run("date +%s.%N; false", retries=2, retry_delay="1s")

        first, second = (b - a for a, b in pairwise(map(float, quick.logs().split())))
        assert first >= 1 and second >= 2
        assert (site.status(patient), len(patient.record()["attempts"])) == (status, 1)
        patient.cancel()
        patient.retry()
        site.until(lambda: len(patient.logs().split()) == 2)
