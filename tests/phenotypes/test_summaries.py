import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.diagnostic import lilliefors

import hpcpm
from hpcpm.phenotypes.summaries import _normality
from tests.connectome.studies import as_dataset


def test_against_scipy_and_statsmodels(tmp_path):
    data = hpcpm.simulate_connectomes(120, 5)
    data["bmi"].values[:4] = np.nan
    hpcpm.describe(data, out=tmp_path / "sample")
    tables = {
        name: table.set_index("variable")
        for name, table in hpcpm.tables(tmp_path / "sample").items()
    }
    people = data[["bmi", "sex", "mean_fd"]].to_dataframe().dropna()
    women, men = (part["bmi"] for _, part in people.groupby("sex"))

    summary = tables["demographics"].loc["bmi"].set_index("group")
    assert summary["subjects"].to_dict() == {"all": 116, "female": len(women), "male": len(men)}
    assert summary.loc["male", ["mean", "sd"]].tolist() == pytest.approx([men.mean(), men.std()])
    assert tables["categories"].loc["sex"]["subjects"].sum() == 120
    welch = stats.ttest_ind(women, men, equal_var=False)
    found = tables["differences"].loc["bmi", ["t", "df", "p"]]
    assert found.tolist() == pytest.approx([welch.statistic, welch.df, welch.pvalue])
    expected = stats.spearmanr(people["bmi"], people["mean_fd"])
    assert tables["motion"].loc["bmi", ["rho", "p"]].tolist() == pytest.approx(list(expected))
    found, expected = tables["motion"].loc["bmi"], stats.pearsonr(people["bmi"], people["mean_fd"])
    assert found[["r", "p_pearson"]].tolist() == pytest.approx(list(expected))
    distance, p = lilliefors(people["bmi"])
    assert tables["normality"].loc["bmi", "distance"] == pytest.approx(distance)
    assert tables["normality"].loc["bmi", "p"] == pytest.approx(p, abs=0.04)
    assert tables["normality"].loc["age", "p"] < 0.05  # it is uniform


def test_p_values_are_uniform_on_null_data():
    random = np.random.default_rng(0)
    columns = {f"v{number}": random.normal(size=60) for number in range(60)}
    data = as_dataset(np.ones((60, 3)), sex=np.arange(60) % 2, **columns)
    tables = hpcpm.tables(hpcpm.describe(data))
    for name in ("normality", "differences", "correlations"):
        assert stats.kstest(tables[name]["p"], "uniform").pvalue > 0.01


def test_a_large_samples_normality_is_tested_at_its_level():
    columns = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 1000)))
    p = [row[-1] for row in _normality(columns, seed=0)]
    assert stats.kstest(p, "uniform").pvalue > 0.01


def test_free_text_is_not_listed_and_a_wrong_column_is_named():
    data = hpcpm.simulate_connectomes(12, 5)
    data["initials"] = "subject", [f"A{number}" for number in range(12)]
    assert "initials" not in set(hpcpm.tables(hpcpm.describe(data))["categories"]["variable"])
    with pytest.raises(hpcpm.InputError, match="Did you mean 'site'"):
        hpcpm.describe(data, by="sites")


def test_long_codes_keep_their_own_labels():
    data = hpcpm.simulate_connectomes(12, 5)
    data["clinic"] = "subject", 1_000_001.0 + np.arange(12) % 2
    tables, codes = hpcpm.tables(hpcpm.describe(data, by="clinic")), {"1000001", "1000002"}
    assert set(tables["demographics"]["group"]) == {"all", *codes}
    assert set(tables["categories"].query("variable == 'clinic'")["value"]) == codes
    assert set(tables["differences"][["group_1", "group_2"]].iloc[0]) == codes
