"""Drawing a report's figures in the caller's process, and leaving that as it was."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import pytest
from PIL import Image

import hpcpm
from hpcpm.reporting import rendering
from tests.reporting.reading import quick_cpm, without_atlas

A_USERS_SESSION = """
import sys
import matplotlib
import hpcpm

def state():
    settings = {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}
    return settings, matplotlib.get_backend(auto_select=False)

matplotlib.rcParams.update({"font.size": 30, "savefig.bbox": "tight", "interactive": True})
if uses_pyplot := sys.argv[2] == "True":
    import matplotlib.pyplot as plt
    theirs = plt.figure()
before = state()
page = hpcpm.report(sys.argv[1], "page.html")
assert "Glass brains of" in page.read_text() and "nilearn.plotting" in sys.modules
assert state() == before
assert not uses_pyplot or (plt.get_fignums() == [1] and plt.gcf() is theirs and not theirs.axes)
"""


@pytest.fixture(scope="module")
def data(client):
    return hpcpm.simulate_connectomes(30, 12, effect=0.6)


@pytest.fixture(scope="module")
def result(data):
    return quick_cpm(without_atlas(data))


def figure_files(page):
    files = page.with_name(f"{page.stem}-files").glob("figures/*")
    return {file.name: file.read_bytes() for file in files}


def test_a_png_has_300_dots_in_an_inch(result, tmp_path):
    width, height = (figure := hpcpm.figures.null(result)).get_size_inches()
    rendering.save_figure(figure, tmp_path, "null")
    with Image.open(tmp_path / "null.png") as image:
        assert image.size == pytest.approx((300 * width, 300 * height), abs=1)  # it is truncated
        assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)


@pytest.mark.parametrize(("backend", "uses_pyplot"), [("PDF", True), ("module://absent", False)])
def test_the_users_settings_backend_and_figures_stay(data, tmp_path, backend, uses_pyplot):
    quick_cpm(data, repeats=1, permutations=0, out=tmp_path / "cpm.zarr")
    command = [sys.executable, "-c", A_USERS_SESSION, "cpm.zarr", str(uses_pyplot)]
    settings = {"MPLBACKEND": backend, "XDG_CACHE_HOME": str(tmp_path)}
    settings["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # or it would list the fonts again
    subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True)


def test_threads_give_the_same_figures_and_leave_the_settings(result, tmp_path):
    alone = figure_files(hpcpm.report(result, tmp_path / "alone.html"))
    assert len(alone) == 6
    with matplotlib.rc_context({"font.size": 30}), ThreadPoolExecutor() as pool:
        pages = list(pool.map(hpcpm.report, [result] * 2, [tmp_path / f"{n}.html" for n in "ab"]))
        assert matplotlib.rcParams["font.size"] == 30
    assert all(figure_files(page) == alone for page in pages)


@pytest.mark.parametrize("is_collecting", [False, True])
def test_each_figure_is_freed_before_the_next(result, tmp_path, monkeypatch, is_collecting):
    save, figures, counts = rendering.save_figure, weakref.WeakSet(), []

    def count(figure, *place):
        figures.add(figure)
        counts.append(len(figures))
        return save(figure, *place)

    monkeypatch.setattr(rendering, "save_figure", count)
    if not is_collecting:
        gc.disable()  # in a large session, a full collection is as rare
    try:
        hpcpm.report(result, tmp_path / "page.html")
        assert gc.isenabled() == is_collecting and not figures
    finally:
        gc.enable()
    assert counts == [1, 1, 1]


def test_a_missing_font_gives_one_warning(data, tmp_path):
    name = "a\U0001d2e0"  # a Mayan numeral
    result = quick_cpm(without_atlas(data).rename(score=name), name)
    with pytest.warns(hpcpm.ReportWarning, match="No font here has") as caught:
        hpcpm.report(result, tmp_path / "page.html")
    assert len(caught) == 1
