import random
import re
from dataclasses import replace

import pytest
from helpers import ROOT

import bubblelab as bl
from bubblelab.cli import main
from bubblelab.schedules.catalog import CATALOG

STORED = ROOT / "tests" / "stored" / "trace.csv"
TEXT = STORED.read_text()
HEADER, *ROWS = TEXT.splitlines()


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **options):
        (tmp_path / "step.csv").write_bytes(text.encode(encoding))
        return bl.Trace.load(tmp_path / "step.csv", **options)

    return load


def table_of(trace, folder):
    replace(trace, kind="measured").save(folder / "saved.csv")
    return (folder / "saved.csv").read_text()


def times(trace):
    return [time for event in trace.events for time in (event.start, event.end)]


def with_times(write):
    return re.sub(r"\d+\.\d+", lambda match: write(float(match[0])), TEXT)


def test_the_stored_table_loads():
    trace = bl.Trace.load(STORED)
    assert trace.events == bl.simulate(bl.schedule("1f1b", 2, 2), bl.Costs(1.25, comm=0.125)).events
    assert (trace.kind, trace.name) == ("measured", "trace")


@pytest.mark.parametrize("name", CATALOG)
def test_a_round_trip_is_exact_and_warns_that_the_kind_is_lost(name, tmp_path):
    trace = bl.simulate(bl.schedule(name, 3, 6), bl.Costs(1 / 3, comm=0.7))
    with pytest.warns(UserWarning, match="kind='simulated'"):
        trace.save(tmp_path / "step.csv")
    loaded = bl.Trace.load(tmp_path / "step.csv", kind="simulated")
    assert (loaded.events, loaded.kind) == (trace.events, "simulated")


SPREADSHEETS = {
    "semicolons and decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "quoted decimal commas": with_times(lambda time: f'"{time}"').replace(".", ","),
    "tabs and CRLF": TEXT.replace(",", "\t").replace("\n", "\r\n"),
    "shuffled": "\n".join([HEADER, *random.Random(0).sample(ROWS, len(ROWS))]),
    "exponents": with_times(lambda time: f"{time:.6E}"),
    "another origin": with_times(lambda time: str(time + 1.7e9)),
    "an origin after the start": with_times(lambda time: str(time - 3)),
    "further columns": "".join(f"x,{line},,\n" for line in TEXT.title().splitlines()),
    "a title and blank rows": f"sep=,\nStep 29,,,\n,,,\n{TEXT},,,\n# the end\n",
    "thousands": with_times(lambda time: f'"{1000 * time:,.1f}"').replace("start,end", "start (ms),end_ms"),
    "a column of units": with_times(lambda t: str(1000 * t)).replace("\n", ",ms\n").replace("d,ms", "d,Unit"),
    "a unit in the title too": "Forwards of 40 ms\n" + TEXT.replace("start,end", "start (s),end (s)"),
    "a unit in words": with_times(lambda t: str(1000 * t)).replace("t,end", "t_msec,end (milliseconds)"),
}


@pytest.mark.parametrize("form", SPREADSHEETS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spreadsheets_file_reads_the_same(form, encoding, load):
    trace, expected = load(SPREADSHEETS[form], encoding), bl.Trace.load(STORED)
    assert trace.schedule == expected.schedule
    assert times(trace) == pytest.approx(times(expected))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0F1,1.250,2.500", "0F1,1.250,1.000", "line 3: 0F1 ends at 1.0, before it starts"),
        ("0F1,1.250", "0F1,1.000", "line 3: 0F1 starts at 1.0 and overlaps 0F0"),
        ("0F1,1.250", "0F1,1e999", "line 3: .* times are finite"),
        ("0F1,1.250", "0F1,nan", "line 3: a time is a number"),
        ("0F1,1.250", '0F1,"1,25"', "line 3: a time is a number such as 0.25"),
        ("0F1,1.250", "0F1,1,250", "line 3: there are 5 cells"),
        ("0,0F1", "0,0X1", "line 3: '0X1' is not an action"),
        ("0,0F1", "#REF!,0F1", "line 3: a rank is a whole number"),
        ("0,0F1", "0,0F0", "line 3: 0F0 is repeated"),
        ("0,0F1", "999999999,0F1", "line 3: .* rank 2 has no actions"),
        (ROWS[1] + "\n", "", "line 4 has 0B1.* 0F1 is missing"),
        ("end\n", "end\n,,ms,ms\n", "line 2: .* a unit goes in the headings"),
        ("start", "begin", "line 1: a trace's header"),
        ("start", "start (ms)", "only one of start and end has a unit"),
        ("rank,", "Step 29\n# times in µs\nrank,", "line 2: this says μs, but the headings have no unit"),
        ("end", "end,unit", "line 2: there is no unit"),
    ],
)
def test_an_impossible_table_is_refused_with_its_line(old, new, message, load):
    with pytest.raises(ValueError, match=message):
        load(TEXT.replace(old, new))


@pytest.mark.parametrize("time", ['"{:,.0f}"', "{:,.0f}"])
def test_a_mark_that_could_separate_thousands_is_refused(time, load):
    text = with_times(lambda seconds: time.format(1000 * seconds + 1000).replace(",", "_"))
    text = text.replace("_", ",") if '"' in time else text.replace(",", ";").replace("_", ".")
    with pytest.raises(ValueError, match="line 2: 1[.,]000 is ambiguous"):
        load(text)


def test_timestamps_that_a_spreadsheet_rounded_to_one_value_are_refused(load):
    with pytest.raises(ValueError, match="all the others take no time"):
        load(with_times(lambda time: f"{time + 1.7e9:.5E}"))


def test_numbers_that_start_at_1_are_named(load):
    with pytest.raises(ValueError, match="count from 0"):
        load(re.sub(r"(?<=[FB])\d", lambda digit: str(int(digit[0]) + 1), TEXT))


def test_a_rank_may_overlap_itself_a_little(load):
    assert load(TEXT.replace("0F1,1.250", "0F1,1.24996")).rows[0][1].start == 1.24996


@pytest.mark.parametrize("name", ["naive", "gpipe", "1f1b", "zb_h1", "zb_h2"])
def test_a_table_that_lost_rows_is_refused(name, load, tmp_path):
    lines = table_of(bl.simulate(bl.schedule(name, 2, 4), bl.Costs(1.25)), tmp_path).splitlines()
    for count in range(1, len(lines)):
        with pytest.raises(ValueError, match=r"line \d+|Expected 2 ranks"):
            load("\n".join(lines[:count]), stages=2)


def test_a_table_that_could_not_be_loaded_is_not_saved(tmp_path):
    trace = bl.Trace.load(STORED)
    with pytest.raises(ValueError, match="one whole step"):
        replace(trace, events=trace.events * 2).save(tmp_path / "step.csv")
    with pytest.raises(ValueError, match=r"\.csv or \.json"):
        trace.save(tmp_path / "step.xlsx")
    assert not list(tmp_path.iterdir())


def test_the_command_prints_the_report_or_the_fault(tmp_path, capsys):
    assert main(["explain", str(STORED), "--kind", "simulated"]) == 0
    assert capsys.readouterr().out == f"{bl.explain(bl.Trace.load(STORED, kind='simulated'))}\n"
    (tmp_path / "cut.csv").write_text(TEXT[:-7])
    assert main(["explain", str(tmp_path / "cut.csv")]) == 2
    assert "cut.csv, line 9" in capsys.readouterr().err
