"""CPM through the public call, on AOMIC: python -m benchmarks.cpm --help

HPCPM_TEST_DATA must name the folder of real data. Unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pandas as pd

import hpcpm
from benchmarks.pages import show_table, write_option
from benchmarks.units import cpu_seconds, measure_g, peak_bytes

OUTCOMES = ["IST_fluid", "age", "tied_count"]
# Keywords, and the name of cccpm's counterpart. Slow variants run fewer fits.
VARIANTS = {
    "spearman": ({}, "spearman"),
    "pearson": ({"correlation": "pearson"}, "pearson"),
    "4 confounds": ({"confounds": ["female", "TIV", "noise_1", "noise_2"]}, "confounds"),
    "2 thresholds": ({"threshold": [0.01, 0.005]}, None),
    "control": ({"control": [["female", "TIV"]]}, None),
    "families and sites": ({"families": "pair", "sites": "third"}, None),
    "two slopes": ({"model": "two_slopes"}, None),
    "binary": ({"outcomes": ["female", "large_brain", "older"]}, "binary"),
    "filled edges": ({"missing": "mean", "data": "gaps"}, "filled"),
    "edge tests and lesions": ({"edge_tests": True, "lesions": True}, None),
    "tuned": ({"threshold": [0.01, 0.005], "tune": True}, "tuned"),
    "sparsity": ({"sparsity": 0.005, "repeats": 1, "permutations": 199}, None),
    "kernel ridge": ({"model": "kernel_ridge", "repeats": 10}, None),
    "ridge": ({"model": "ridge", "repeats": 1, "permutations": 199}, None),
}


def import_aomic(folder):
    real = Path(os.environ["HPCPM_TEST_DATA"])
    data = hpcpm.import_connectomes(
        real / "aomic/edges_r.npy",
        phenotypes=real / "aomic/phenotypes.csv",
        measure="r",
        edge_order="upper",
        atlas=real / "shen268/shen268_nodes.csv",
        out=folder / "aomic.zarr",
    )
    noise, order = np.random.default_rng(0).normal(size=(2, 660)), np.arange(660)
    # Columns called family and site would be found, and used in every variant.
    made_up = {"noise_1": noise[0], "noise_2": noise[1], "pair": order // 2, "third": order // 220}
    made_up["large_brain"] = (data["TIV"] > data["TIV"].median()).values
    made_up["older"] = (data["age"] > data["age"].median()).values
    table = data[["fold"]].assign({k: ("subject", 1.0 * v) for k, v in made_up.items()})
    table = table.to_dataframe().drop(columns="fold").reset_index()
    hpcpm.add_phenotypes(folder / "aomic.zarr", table)
    return folder / "aomic.zarr"


def warm_up(data, **keywords):
    """Compiles, or loads the compiled code, for few columns and for many."""
    keywords |= {"outcomes": keywords.get("outcomes", OUTCOMES)[0], "folds": 2, "repeats": 2}
    with hpcpm.connect("local", workers=1):
        hpcpm.cpm(data, **keywords | {"permutations": 63, "null_repeats": 1})


def timed(data, folder, workers=1, warm_up_on=None, **keywords):
    """CPU seconds, wall seconds, the number of fits and the result, from start to stored result."""
    keywords = {"outcomes": OUTCOMES, **keywords}
    warm_up(warm_up_on or data, **keywords)
    cpu, wall = cpu_seconds(), time.perf_counter()
    with hpcpm.connect("local", workers=workers):
        result = hpcpm.cpm(data, out=tempfile.mkdtemp(dir=folder), **keywords)
    cpu, wall = cpu_seconds() - cpu, time.perf_counter() - wall
    options, repeats = result.attrs["options"], result["repeats"].sizes["repeat"]
    shuffled = 1 if options["null_repeats"] == "all" else options["null_repeats"] / repeats
    fits = result["edges"]["fits"].sum().item() * (1 + shuffled * options["permutations"])
    return cpu, wall, fits, result


def estimated(data, **keywords):
    """What `hpcpm check` expects."""
    estimate = hpcpm.cpm.call.estimate(hpcpm.cpm.call.parse({"data": data, **keywords}))
    return (
        f"check expects {estimate.cpu_seconds:.1f} CPU-s, {estimate.worker_bytes / 2**30:.2f} GiB"
    )


@click.group()
@click.pass_context
def main(context):
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory()))


def in_g(seconds):
    return f"{float(f'{seconds / measure_g():.3g}'):,g}"


def job_row(name, seconds, **others):
    return {"Job": name, "CPU time": f"{seconds:.1f} s", "In G": in_g(seconds), **others}


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(VARIANTS)))
@click.option("--repeats", default=4)
@click.option("--peer", help="A Python that has cccpm 0.7.1, to time it too.")
@click.option("--column", default="hpcpm, in G", help="The table's column for this CPU.")
@write_option
@click.pass_obj
def variants(folder, names, repeats, peer, column):
    """The cost of each outcome x permutation x fold, in G."""
    store = import_aomic(folder)
    for name in names or VARIANTS:
        keywords, counterpart = VARIANTS[name]
        keywords, data = {"repeats": repeats, **keywords}, store
        if keywords.pop("data", None):
            data = hpcpm.load(store).load()
            data["connectivity"].values[:10, :267] = np.nan  # ten people lack the first node
        cpu, _, fits, _ = timed(data, folder, **keywords)
        row = {"Variant": name, column: in_g(cpu / fits)}
        if peer and counterpart:
            script = Path(__file__).with_name("cpm_peer.py")
            found = subprocess.run([peer, script, counterpart], capture_output=True, check=True)
            theirs = float(found.stdout.split()[-1])
            row |= {"cccpm, in G": in_g(theirs), "Times as fast": f"{theirs * fits / cpu:.0f}"}
        show_table("cpm-variants", [row])


@main.command()
@click.argument("peer")
@write_option
@click.pass_obj
def kernel_peers(folder, peer):
    """Kernel ridge here, and in PEER: a Python that has himalaya and scikit-learn."""
    cpu, _, fits, _ = timed(import_aomic(folder), folder, model="kernel_ridge", repeats=10)
    script = Path(__file__).with_name("kernel_peers.py")
    found = subprocess.run([peer, script], capture_output=True, check=True, text=True)
    seconds = {"`cpm`, with 3 outcomes, 1,000 shuffles and 10 repeats": cpu / fits}
    seconds |= json.loads(found.stdout)
    show_table("kernel-ridge", [{"Timed": name, "G": in_g(own)} for name, own in seconds.items()])


@main.command()
@write_option
@click.pass_obj
def unshuffled(folder):
    """1,000 folds with no permutation."""
    store = import_aomic(folder)
    for correlation in ("spearman", "pearson"):
        cpu = timed(store, folder, permutations=0, correlation=correlation)[0]
        show_table("cpm-job", [job_row(f"With `permutations=0`, {correlation.title()}", cpu)])


@main.command()
@write_option
@click.pass_obj
def paper(folder):
    """The paper's whole job: through the public call, and from the shell on two workers."""
    cpu, wall, *_ = timed(store := import_aomic(folder), folder)
    used = {"Waited": f"{wall:.0f} s", "Peak memory": f"{peak_bytes() / 2**30:.2f} GiB"}
    rows = [job_row("The call of `cpm`, on one worker", cpu, **used)]
    steps = f'[[steps]]\ncall = "cpm"\ndata = "{store.name}"\noutcomes = {OUTCOMES}\nout = "r.zarr"'
    (folder / "job.toml").write_text(f"reports = false\n[cluster]\nworkers = 2\n{steps}")
    wall = time.perf_counter()
    job = subprocess.Popen([Path(sys.executable).with_name("hpcpm"), "run", folder / "job.toml"])
    usage = os.wait4(job.pid, 0)[2]
    wall, cpu = time.perf_counter() - wall, usage.ru_utime + usage.ru_stime
    used = {"Waited": f"{wall:.0f} s", "Peak memory": f"{usage.ru_maxrss / 2**20:.2f} GiB"}
    show_table("cpm-job", [*rows, job_row("`hpcpm run`, on two workers", cpu, **used)])


@main.command()
@click.option("--keep", type=Path, help="A folder for the two results, from which they resume.")
@write_option
@click.pass_obj
def agreement(folder, keep):
    """The paper's job with ten repeats for the shuffles, and with all. It takes minutes."""
    store, keep = import_aomic(folder), keep or folder
    few, every = (
        hpcpm.cpm(store, OUTCOMES, null_repeats=count, out=keep / f"null-{count}.zarr")
        for count in (10, "all")
    )
    ours, exact = (hpcpm.tables(result)["performance"] for result in (few, every))
    widths = few["scores/null"].std("shuffle") / every["scores/null"].std("shuffle")
    changes = {"The null distribution's SD, as a ratio": widths.values}
    for p in ("p", "p_fwer"):
        error = np.sqrt(exact[p] * (1 - exact[p]) / every["scores"].sizes["shuffle"])
        changes[f"`{p}`, in Monte Carlo standard errors"] = ((ours[p] - exact[p]) / error).values
    rows = [
        {"Change in": name, "Least": f"{own.min():.3f}", "Most": f"{own.max():.3f}"}
        for name, own in changes.items()
    ]
    show_table("cpm-null-repeats", rows)


@main.command()
@click.option("--simulated", type=(int, int), help="Subjects and nodes, instead of AOMIC.")
@click.option("--outcomes", default=100)
@click.option("--permutations", default=1000)
@write_option
@click.pass_obj
def gaps(folder, simulated, outcomes, **keywords):
    """Outcomes that each lack a different 5% of the subjects, against complete ones."""
    if simulated:
        hpcpm.simulate_connectomes(*simulated, out=(store := folder / "data.zarr"))
    else:
        store = import_aomic(folder)
    ids, random = hpcpm.load(store)["subject"].values, np.random.default_rng(0)
    values = random.normal(size=(len(ids), outcomes))
    is_lacking = random.random(values.shape).argsort(axis=0) < round(0.05 * len(ids))
    seconds = []
    for kind, own in {"complete": values, "gaps": np.where(is_lacking, np.nan, values)}.items():
        keywords["outcomes"] = names = [f"{kind}_{number}" for number in range(outcomes)]
        hpcpm.add_phenotypes(store, pd.DataFrame(own, columns=names).assign(subject=ids))
        seconds.append(timed(store, folder, **keywords)[0])
    row = {
        "Subjects, nodes": "{}, {}".format(*simulated) if simulated else "AOMIC",
        "Outcomes": outcomes,
        "Shuffles": f"{keywords['permutations']:,}",
        "Complete": f"{seconds[0]:.0f} s",
        "With gaps": f"{seconds[1]:.0f} s",
        "Ratio": f"{seconds[1] / seconds[0]:.2f}",
    }
    show_table("cpm-gaps", [row], keys=3)


@main.command()
@click.argument("subjects", type=int)
@click.argument("nodes", type=int)
@click.option("--correlation", default="spearman")
@click.option("--model", default="linear")
@click.option("--repeats", default=2)
@click.option("--permutations", default=1000)
@click.pass_obj
def size(folder, subjects, nodes, **keywords):
    """Simulated data of another size. The cost is scaled to 660 subjects x 35,778 edges."""
    keywords["outcomes"] = outcomes = list("abc")
    data = hpcpm.simulate_connectomes(subjects, nodes, outcomes=outcomes, out=folder / "data")
    hpcpm.simulate_connectomes(60, 30, outcomes=outcomes, out=(small := folder / "small"))
    cpu, _, fits, _ = timed(folder / "data", folder, warm_up_on=small, **keywords)
    peak, scale = peak_bytes(), data["connectivity"].size / 660 / 35_778
    print(f"{cpu:.1f} CPU-s, {cpu / fits / scale / measure_g():.2f} G, {peak / 2**30:.2f} GiB")
    print(estimated(folder / "data", **keywords))


@main.command()
@click.pass_obj
def findings(folder):
    """AOMIC split 460/200, and ABIDE's age with its sites respected."""
    store, abide = import_aomic(folder), Path(os.environ["HPCPM_TEST_DATA"]) / "abide"
    last = hpcpm.load(store)["subject"].values[459]
    found = hpcpm.cpm(store, "IST_fluid", where=f"subject <= '{last}'", repeats=10)
    results = {"discovery": found}
    results["validation"] = hpcpm.validate(found, store, where=f"subject > '{last}'")
    phenotypes = next(abide.glob("*.csv"))
    data = hpcpm.import_timeseries(abide / "timeseries", phenotypes=phenotypes, id_column="SUB_ID")
    for name, keywords in {
        "ABIDE, sites ignored": {"sites": None},
        "ABIDE, shuffled within sites": {"sites": "SITE_ID"},
        "ABIDE, site removed too": {"sites": "SITE_ID", "confounds": "SITE_ID"},
    }.items():
        results[name] = hpcpm.cpm(data, "AGE_AT_SCAN", **keywords)
    for name, result in results.items():
        print(name, hpcpm.tables(result)["performance"].to_string(), sep="\n")


if __name__ == "__main__":
    main()
