"""Our files in other viewers, and `tensmith view`."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import hatchet
import pytest
import torch
from profiles import TIME, read

from tensmith import profiler
from tensmith.cli import main
from tensmith.profiler import summary
from tensmith.profiler.roofline import Roofline, measure_roofline
from tensmith.targets.cpu.isa import ISAS

STORED = Path(__file__).parents[1] / "stored" / "profile-1.hatchet"
HOSTILE = "</script><img src=x onerror=document.title='broken'><!--/*script*/ [red]\x1b[2J"


def frame(name, *children, **metrics):
    metrics = {TIME if key == "ns" else key: value for key, value in metrics.items()}
    return {"frame": {"name": name, "type": "function"}, "metrics": metrics, "children": children}


def write(name, *children, devices=None):
    Path(name).write_text(json.dumps([frame("ROOT", *children), devices or {"CPU": {"0": {}}}]))


@pytest.fixture
def recorded(loaded):
    profiler.start("p")
    with profiler.scope("serve", {"requests": 5, "label": "text"}):
        for _ in range(5):
            loaded(torch.ones(8, 32).numpy())
    profiler.finalize()
    return read("p")


@pytest.fixture
def view(capsys, monkeypatch):
    """Gives the words of each line, on a machine with 100 GFLOP/s and 10 GB/s past 1 MB."""
    roofline = Roofline({8: 400e9, 32: 100e9}, {0: 50e9, 10**6: 10e9})
    monkeypatch.setattr(summary, "measure_roofline", lambda *_: roofline)

    def view(*words, status=0):
        assert main(["view", *map(str, words)]) == status
        out, err = capsys.readouterr()
        return err if status else [" ".join(line.split()) for line in out.splitlines()]

    return view


@pytest.fixture
def handmade():
    write(
        "a.hatchet",
        frame(
            "serve",
            frame("conv", ns=4e6, count=2, flops=2e8, flops32=2e8, bytes=1e6, source="m.py:3"),
            frame(
                "deep",
                frame("copy", ns=2.5e6, count=1, bytes=2e7),
                frame("dot", ns=5e5, count=1, flops8=5e7),
            ),
            ns=3e6,
            **{"host_time (ns)": 3e6},
        ),
    )


def test_hatchet_adds_up_our_numbers(recorded):
    graph = hatchet.GraphFrame.from_literal(json.loads(Path("p.hatchet").read_text())[:1])
    graph.update_inclusive_columns()
    table = graph.dataframe.set_index("name")
    assert table.loc["ROOT", f"{TIME} (inc)"] == recorded.total()
    assert table.loc["head", "flops (inc)"] == 5 * 2 * 8 * 64 * 16
    assert table.loc["serve", "count (inc)"] == 15
    assert table.loc["ROOT", "requests (inc)"] == 5


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_protons_viewer_prints_our_numbers(recorded):
    viewer = Path(sys.executable).with_name("proton-viewer")

    def printed(metrics):
        text = subprocess.check_output([viewer, "-m", metrics, "p.hatchet"], text=True)
        lines = re.findall(r"([\d.]+|nan) +([\d.]+|nan) +(\S+)", re.sub(r"\x1b\[[\d;]*m", "", text))
        return {name: (float(first), float(second)) for first, second, name in lines}

    times, rates = printed("time/us,count"), printed("gflop32/s,gbyte/s")
    assert times["ROOT"] == pytest.approx((recorded.total() / 1e3, 15), abs=1e-3)
    head = recorded["serve"]["head"]
    assert times["head"] == pytest.approx((head.total() / 1e3, 5), abs=1e-3)
    expected = [head.total(metric) / head.total() for metric in ("flops", "bytes")]
    assert rates["matmul#1"] == pytest.approx(expected, abs=1e-3)


def test_the_tree_and_the_ranking(view, handmade):
    assert view("a.hatchet")[1:-2] == [
        "ROOT 10.00 ms 100.0% 25.0 2.1 41%",
        "serve 10.00 ms 100.0% 25.0 2.1 41% 3.00 ms",
        "conv 4.00 ms 40.0% 2 50.0 0.2 50%",
        "deep 3.00 ms 30.0% 16.7 6.7 71%",
        "copy 2.50 ms 25.0% 1 8.0 80%",
        "dot 500.0 us 5.0% 1 100.0 25%",
        "",
        "time share count GFLOP/s GB/s roofline ranked source fuses",
        "4.00 ms 40.0% 2 50.0 0.2 50% serve.conv m.py:3",
        "3.00 ms 30.0% serve (host)",
        "2.50 ms 25.0% 1 8.0 80% serve.deep.copy",
        "500.0 us 5.0% 1 100.0 25% serve.deep.dot",
    ]


@pytest.mark.parametrize(
    ("words", "tree", "rows"),
    [
        (("-i", r"deep\.c"), "ROOT serve deep copy", 1),
        (("-i", "deep"), "ROOT serve deep copy dot", 2),
        (("-e", "deep"), "ROOT serve conv", 2),
        (("-d", "1", "--top", "3"), "ROOT serve", 3),
        (("-t", "26"), "ROOT serve conv deep", 2),
        (("-i", "nothing"), "ROOT", 0),
    ],
)
def test_filters(view, handmade, words, tree, rows):
    lines = view("a.hatchet", *words)
    gap = lines.index("")
    assert " ".join(line.split()[0] for line in lines[1:gap]) == tree
    assert len(lines[gap + 2 : -2]) == rows and "10.00 ms" in lines[1]


def test_a_diff_ranks_the_changes(view, handmade):
    write("b.hatchet", frame("serve", frame("conv", ns=1e6, count=4), frame("new", ns=2e5), ns=3e6))
    lines = view("b.hatchet", "--diff", "a.hatchet")
    assert lines[1] == "ROOT 10.00 ms 4.20 ms -5.80 ms 0.42"
    assert lines[lines.index("") + 2 :][:4] == [
        "4.00 ms 1.00 ms -3.00 ms 0.25 2 -> 4 serve.conv",
        "2.50 ms - -2.50 ms 1 -> 0 serve.deep.copy",
        "500.0 us - -500.0 us 1 -> 0 serve.deep.dot",
        "- 200.0 us +200.0 us serve.new",
    ]


def test_a_gpu_profile_of_protons_has_no_roofline_here(view):
    kernel = frame("kernel", device_id="0", device_type="CUDA", **{"Time (ns)": 2000, "Count": 4})
    write("gpu.json", frame("gemm", kernel, flops16=6e6), devices={"CUDA": {"0": {"arch": "90"}}})
    lines = view("gpu.json")
    assert lines[2:4] == ["gemm 2.0 us 100.0% 3000.0", "kernel 2.0 us 100.0% 4"]
    assert lines[-1].startswith("No roofline: the profile is from CUDA")


def test_the_first_released_profile_still_opens(view):
    lines = view(STORED)
    assert any(re.search(r" 50 .* net\.head\.matmul#1 profiles\.py:\d+$", line) for line in lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("words", "not JSON"),
        ('[{"frame": {"name": "ROOT"}, "chil', "cut short"),
        ("[1, 2]", "no tree of frames"),
        ('{"traceEvents": []}', "Perfetto"),
        ("PK\x03\x04", "tensmith profile"),
        ("[" * 100_000, "nests deeper"),
        (json.dumps([frame("ROOT", 5)]), "a child of frame 'ROOT'"),
        (json.dumps([frame("ROOT", frame("x", ns=float("nan")))]), "'x' has a time of nan"),
    ],
    ids=lambda text: text[:12],
)
def test_a_file_that_is_no_profile(view, text, message):
    Path("x").write_text(text)
    assert re.fullmatch(f"tensmith: 'x' is not a profile: .*{message}.*\n", view("x", status=1))


def test_names_stay_text_in_the_terminal(view):
    write("a.hatchet", frame(HOSTILE, ns=1))
    assert HOSTILE.replace("\x1b", r"\x1b") in view("a.hatchet")[2]


@pytest.mark.parametrize(
    "isa", [isa.name for isa in ISAS if isa.runs_here() and not isa.base] + [""]
)
def test_the_roofline_is_measured_on_every_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("TENSMITH_ISA", isa)
    monkeypatch.setattr("tensmith.profiler.roofline._LARGEST_READ", 1 << 17)
    roofline = measure_roofline([8, 16, 32, 64], 1)
    # A loop that the C compiler had removed would seem faster than any core.
    assert all(
        0 < rate < 1e13 for rate in (*roofline.flops.values(), *roofline.bandwidths.values())
    )
    assert list(roofline.flops) == [8, 16, 32, 64] and len(roofline.bandwidths) == 4


_PROBE = """<script>
const texts = query => [...document.querySelectorAll(query)].map(element => element.textContent);
const click = (query, text) =>
  [...document.querySelectorAll(query)].find(element => element.textContent === text).click();
const widths = () => Object.fromEntries([...document.querySelectorAll("#flame button")].map(
  bar => [bar.textContent, bar.getBoundingClientRect().width / byId("flame").clientWidth]));
const seen = {widths: widths(), byTime: texts("td:first-child")};
seen.first = texts("#rows tr:first-child td");
click("th button", "GB/s");
seen.byRate = texts("td:first-child");
click("th button", "GB/s");
seen.reversed = texts("td:first-child");
click("#flame button", "deep");
Object.assign(seen, {zoomed: widths(), points: texts("circle"), roofs: texts("polyline").length,
                     images: document.images.length, title: document.title});
add(document.body, "pre", {}, JSON.stringify(seen));
</script>"""


@pytest.mark.needs("chromium")
def test_the_page_in_a_browser(view, handmade, tmp_path):
    Path("a.hatchet").write_text(
        Path("a.hatchet").read_text().replace('"conv"', json.dumps(HOSTILE))
    )
    assert view("a.hatchet", "--html") == ["Wrote a.html."]
    page = Path("a.html").read_text()
    assert not re.search(r"https?:|<link|<img", page)
    Path("a.html").write_text(page + _PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    words = ["chromium", *flags, (tmp_path / "a.html").as_uri()]
    dom = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1]))

    shares = {"ROOT": 1, "serve": 1, HOSTILE: 0.4, "deep": 0.3, "copy": 0.25, "dot": 0.05}
    assert seen["widths"] == pytest.approx(shares, abs=0.002)
    assert (
        seen["zoomed"]["dot"] == pytest.approx(1 / 6, abs=0.002) and HOSTILE not in seen["zoomed"]
    )
    assert seen["first"] == [
        f"serve.{HOSTILE}",
        "4.00 ms",
        "40.0%",
        "2",
        "50.0",
        "0.3",
        "50%",
        "m.py:3",
    ]
    assert seen["byTime"][1:] == ["serve (host)", "serve.deep.copy", "serve.deep.dot"]
    assert seen["byRate"][0] == seen["reversed"][-1] == "serve.deep.copy"
    assert [text.splitlines()[0] for text in seen["points"]] == [f"serve.{HOSTILE}"]
    assert (seen["roofs"], seen["images"], seen["title"]) == (4, 0, "a.hatchet")


def test_chosen_metrics(handmade, view):
    root, devices = json.loads(Path("a.hatchet").read_text())
    root["metrics"] = {"count": 0, "flops": 0, "bytes": 0}  # which makes them inclusive
    Path("a.hatchet").write_text(json.dumps([root, devices]))
    assert view("-m", "time/ms,gflop/s,avg_time/us,bytes/%,source", "a.hatchet")[1:] == [
        "10.000 20.000 2500.000 100.000 - ROOT",
        "10.000 20.000 2500.000 100.000 - serve",
        "4.000 50.000 2000.000 4.762 m.py:3 conv",
        "3.000 0.000 1500.000 95.238 - deep",
        "2.500 0.000 2500.000 95.238 - copy",
        "0.500 0.000 500.000 0.000 - dot",
    ]
    assert "0.500 conv" in view("-m", "util", "a.hatchet")
    assert "no metric 'watts'" in view("-m", "watts", "a.hatchet", status=1)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("-i d", "ROOT serve deep copy dot"),
        ("-i co", "ROOT serve conv deep copy"),
        ("-e deep", "ROOT serve conv"),
        ("-t 3", "ROOT serve conv deep"),
        ("-d 2", "ROOT serve"),
        ("-d 1 --print-sorted", "ROOT time/ms serve conv deep copy dot"),
    ],
)
def test_filters_of_chosen_metrics(options, names, handmade, view):
    lines = view("-m", "time/ms", *options.split(), "a.hatchet")[1:]
    assert [line.split()[-1] for line in lines if line] == names.split()


def test_the_list_of_metrics_of_a_stored_profile(view):
    lines = view("--list", STORED)
    split = lines.index("Available exclusive metrics:")
    assert {"- time", "- flops32"} <= set(lines[:split]) and "- device_id" in lines[split:]


def test_a_difference_of_chosen_metrics(view):
    write("old.hatchet", frame("a", frame("gone", ns=1)), frame("b", ns=5))
    write("new.hatchet", frame("a", ns=4), frame("b", ns=2))
    lines = view("-m", "time", "-diff", "old.hatchet", "new.hatchet")[1:]
    assert lines == ["0 ROOT", "3 a", "-1 gone", "-3 b"]


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("full", "/a/m.py:3@f"),
        ("file_function_line", "m.py:3@f"),
        ("function_line", "3@f"),
        ("file_function", "m.py@f"),
    ],
)
def test_the_formats_of_frames(form, name, view):
    write("p.hatchet", frame("/a/m.py:3@f", frame("in/out", ns=1), ns=1))
    assert view("-m", "time", "-f", form, "p.hatchet")[2:] == [f"2 {name}", "1 in/out"]
    assert view("-f", form, "p.hatchet")[2].split()[0] == name
