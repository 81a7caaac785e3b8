from workbench.base.progress import progress, reporting_to


def test_a_listener_is_told_of_steps_of_bytes_and_of_work_with_no_known_end():
    told = []
    with reporting_to(lambda *news: told.append(news)):
        with progress("Scanning", 4) as advance:
            advance()
        with progress("Writing", 4000, unit="B", done=1000) as advance:
            advance(2000)
        with progress("Downloading", None, unit="B") as advance:
            advance(5)
        with progress(None, 4) as advance:
            advance()
    assert told == [(0.25, "Scanning: 1 of 4."), (0.75, "Writing: 3.0 kB of 4.0 kB."), (None, "Downloading: 5 B.")]
