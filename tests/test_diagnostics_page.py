from shardplan.reports.catalog import all_codes, codes_by_topic
from tools.diagnostics import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `python -m tools.diagnostics`"


def test_no_two_codes_share_a_slug():
    assert len(all_codes()) == sum(map(len, codes_by_topic().values()))
