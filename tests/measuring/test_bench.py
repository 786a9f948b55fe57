import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas
import pytest

from outsize import OutsizeError
from outsize.measuring import latency, traces
from outsize.measuring.load import RequestTiming
from outsize.measuring.traces import Arrival

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:59.9000000,40,12
2023-11-16 18:16:00.0000000,8,1
2023-11-16 18:16:00.1000000,400,20
"""


def timed(*times):
    return "time;input tokens;output tokens\n" + "".join(
        f"{each};1,200;3.0E+01\n" for each in times
    )


class Plain(BaseHTTPRequestHandler):
    """Knows no extensions, counts nothing, takes 0.1 s to start, and refuses long prompts."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "plain"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "ignore_eos" in body or len(body["prompt"].split()) > 99 or body["model"] != "plain":
            return self.answer(400, "No\x1b[2J")
        self.answer(200, ": wait\n\n")
        time.sleep(0.1)
        for left in reversed(range(body["max_tokens"])):
            choice = {"text": "a", "finish_reason": None if left else "length"}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\r\n\r\n".encode())
        return None

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Plain) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace.csv").write_text(AZURE)
    return path


@pytest.mark.usefixtures("quick_probes")
def test_speeds_beside_their_rooflines(call, tiny_folder):
    given = "--prompt-tokens=40", "--context=20", "--batch=1", "--batch=3", "--rounds=1"
    given += "--weights=q4", "--weights=q8"
    report = json.loads(call("bench", tiny_folder, *given, "--json").out)
    assert [line["work"] for line in report["lines"]] == [
        "Prefill of 40",
        "Decode of 1",
        "Decode of 3",
    ]
    for line in report["lines"]:
        assert 0 < line["tokens_per_second"] < line["roofline"]["tokens_per_second"]
    assert "Measured  Predicted  Roofline" in call("bench", tiny_folder, *given).out
    assert "Lower --batch" in call("bench", tiny_folder, "--batch=600", "--context=1").err
    assert "Lower --prompt-tokens" in call("bench", tiny_folder, "--context=639").err


def test_a_trace_against_a_plain_server(call, url, trace, tmp_path):
    given = (
        "--requests=2",
        "--rate=50",
        "--rate=100",
        "--ttft=50ms",
        "--plot",
        tmp_path / "plot.svg",
    )
    run = call("bench", "--url", url, "--trace", trace, *given, "--json")
    assert run.code == 0
    assert "does not take ignore_eos" in run.err
    runs = json.loads(run.out)["runs"]
    assert [each["rate"] for each in runs] == pytest.approx([50, 100])
    for each in runs:
        assert (each["prompt_tokens"], each["reply_tokens"], each["goodput"]) == (48, 13, 0)
        assert each["ttft"]["p50"] >= 0.1
    assert (tmp_path / "plot.svg").read_text().count("2: 100/s") == 2

    failed = call("bench", "--url", url, "--trace", trace)
    assert (failed.code, "TTFT" in failed.out) == (1, True)
    assert "1 requests failed" in failed.err
    assert "HTTP 400 No\\x1b[2J" in failed.err
    assert "Cannot use the server" in call("bench", "other", "--url", url, "--trace", trace).err


def test_percentiles_and_goodput():
    outcomes = [RequestTiming(n, 11, n + n / 10, n + n / 10 + 0.5, 5, 11) for n in range(11)]
    outcomes[0].last = 2  # It starts at once, but is slow.
    found = latency.figures(
        [*outcomes, RequestTiming(11, 5, last=12, error="HTTP 429")], latency.Slo(0.55, 0.1)
    )
    assert found["ttft"] == pytest.approx({"p50": 0.5, "p90": 0.9, "p99": 0.99})
    assert found["tpot"]["p50"] == pytest.approx(0.05)
    assert (found["rate"], found["within_aims"], found["goodput"]) == (1, 5 / 12, 5 / 12)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", AZURE),
        ("b.CSV", "\ufeff" + AZURE.lower().replace(",", ";").replace("\n", "\r\n\r\n")),
        (
            "c.csv",
            "Timestamp,Model,Request tokens,Response tokens\n5.1,x,8,1\n5,x,40,12\n5.2,x,400,20",
        ),
    ],
)
def test_traces_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    arrivals = traces.at_rate(traces.read_trace(tmp_path / name, None, 0.25), 2)
    assert arrivals == [
        pytest.approx(Arrival(*each), abs=1e-4) for each in [(0, 10, 3), (0.5, 2, 1), (1, 100, 5)]
    ]


@pytest.mark.parametrize(
    "times",
    [
        ("11/16/2023 11:59:00 PM", "11/17/2023 12:00:00 AM", "11/17/2023 12:02:00 AM"),
        ("30.11.23 23:59", "01.12.23 00:00", "01.12.23 00:02"),
        ("1/2/2024 9:59", "1/2/2024 10:00", "1/2/2024 10:02"),
        ("2023/11/16 18:15:01.5", "2023/11/16 18:16:01.5", "2023/11/16 18:18:01.5"),
        ("16-Nov-23 18:15:01", "16-Nov-23 18:16:01", "16-Nov-23 18:18:01"),
        ("Nov 16, 2023 6:15 PM", "Nov 16, 2023 6:16 PM", "Nov 16, 2023 6:18 PM"),
        ("59:46.7", "00:46.7", "02:46.7"),
        ("23:59:30", "0:00:30", "0:02:30"),
        ("45246.75", "45246.750694444", "45246.752083333"),
        ("45246", "45306", "45426"),
        ("0,5", "60,5", "180,5"),
        ("900.5", "960.5", "1,080.5"),
    ],
    ids=lambda times: times[0],
)
def test_times_as_a_spreadsheet_saves_them(times, trace):
    trace.write_text(f"A title\n{timed(*times)}Total;3600;90\n")
    expected = [pytest.approx(Arrival(seconds, 1200, 30), abs=1e-3) for seconds in (0, 60, 180)]
    assert traces.read_trace(trace, None, 1) == expected


@pytest.mark.filterwarnings("ignore:The default formatting of datetime")
@pytest.mark.parametrize("kind", ["csv", "json", "parquet", "excel"])
def test_a_trace_as_pandas_saves_it(kind, trace):
    path = trace.with_name(f"saved.{kind.replace('excel', 'xlsx')}")
    getattr(pandas.read_csv(trace, parse_dates=["TIMESTAMP"]), f"to_{kind}")(path)
    expected = [pytest.approx(each, abs=1e-3) for each in traces.read_trace(trace, None, 1)]
    assert traces.read_trace(path, None, 1) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (AZURE.replace(",400,", ",1.400,"), "line 4: a length must be a whole number"),
        (AZURE.replace("2023-11-16 18:16:00.0", "11/16/23 0"), "line 3: a time must be"),
        (timed("1/2/24 23:59", "2/2/24 0:00", "2/2/24 0:01"), "line 3: .* day or its month first"),
        (timed("13/1/24 1:00", "1/13/24 1:00", "1/13/24 1:00"), "line 3: a time must be"),
        (timed("1,000", "2,500", "3,250"), "line 2: the comma .* decimals or thousands"),
        (AZURE.replace("Generated", "Made"), "needs one column for its reply"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n", "must have from 1 to"),
    ],
)
def test_a_bad_trace(trace, text, complaint):
    trace.write_text(text)
    with pytest.raises(OutsizeError, match=complaint):
        traces.read_trace(trace, None, 1)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ([], "Name a MODEL"),
        (["model", "--rate=1"], "--rate needs --url"),
        (["model", "--batch=0"], "--batch must be"),
        (["--url=x", "--ram=1GiB"], "--ram cannot go with --url"),
        (["--url=x"], "needs a --trace"),
    ],
)
def test_options_that_do_not_go_together(call, given, complaint):
    assert complaint in call("bench", *given).err
