"""One set of connectomes, as each tool writes it. A writer gives its source and options."""

import hdf5storage
import nibabel
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
from nibabel import cifti2
from nilearn.connectome import sym_matrix_to_vec

from tests.readers.samples import (
    EDGES,
    IDS,
    NODE_NAMES,
    NODES,
    UPPER,
    R,
    Z,
    time_series,
    with_diagonal,
    write_each,
)

BARE_IDS = [subject.removeprefix("sub-") for subject in IDS]
LAYOUTS = {}


def layout(write):
    LAYOUTS[write.__name__] = write
    return write


def tabs(path, matrix):
    """MATLAB's save -ASCII -DOUBLE -TABS, which ends every row in a tab."""
    rows = ("".join(f"{value:24.16e}\t" for value in row) for row in matrix)
    path.write_text("\n".join(rows).replace("inf", "Inf") + "\n")


def cells(texts):
    return np.array(texts, object)


def parcels(names=NODE_NAMES):
    voxels = [cifti2.BrainModelAxis.from_surface([at], NODES, "CortexLeft") for at in range(NODES)]
    return cifti2.ParcelsAxis.from_brain_models(list(zip(names, voxels, strict=True)))


def relmat(path, matrix, names=NODE_NAMES):
    pd.DataFrame(matrix, names, names).to_csv(path, sep="\t", na_rep="n/a", index_label="Node")


@layout
def gretna_folder(folder):
    write_each(folder, "GretnaSFCMatrixZ/z{}.txt", Z, tabs, BARE_IDS)
    write_each(folder, "GretnaSFCMatrixR/r{}.txt", with_diagonal(R, 0), tabs, BARE_IDS)
    write_each(folder, "GretnaTimeCourse/{}.txt", time_series(), tabs, BARE_IDS)
    (folder / "GretnaSFCMatrixZ/NodalIndex.txt").write_text("1\n2\n3\n")
    return folder, {}


@layout
def gretna_r(folder):
    (folder / "NodalIndex.txt").write_text("1\n2\n3\n")
    return write_each(folder, "r{}.txt", with_diagonal(R, 0), tabs) / "*.txt", {}


def conn_variables(matrices):
    """An extra target comes first, and the others are in another order."""
    order = np.random.default_rng(0).permutation(NODES)
    targets = np.concatenate([matrices[:, :1] * 0 + 0.5, matrices[:, order]], axis=1)
    names2 = cells(["Grey Matter", *cells(NODE_NAMES)[order]])
    others = {"regressors": {"names": cells(["atlas"])}, "SE": np.ones(NODES + 1), "DOF": 58.0}
    return {"Z": targets, **others, "names": cells(NODE_NAMES), "names2": names2}


@layout
def conn_subjects(folder):
    for number, matrix in enumerate(with_diagonal(Z, np.nan), start=1):
        name = f"resultsROI_Subject{number:03}_Condition001.mat"
        scipy.io.savemat(folder / name, conn_variables(matrix))
    conn_condition(folder)
    return folder, {}


@layout
def conn_condition(folder):
    variables = conn_variables(with_diagonal(Z, np.nan).transpose(1, 2, 0))
    scipy.io.savemat(folder / "resultsROI_Condition001.mat", variables)
    return folder / "resultsROI_Condition001.mat", {}


@layout
def conn_condition_v73(folder):
    variables = conn_variables(with_diagonal(Z, np.nan).transpose(1, 2, 0))
    path = folder / "resultsROI_Condition001.mat"
    hdf5storage.savemat(str(path), variables, store_python_metadata=False)
    return path, {}


@layout
def yale(folder):
    scipy.io.savemat(
        folder / "all.mat", {"all_mats": R.transpose(1, 2, 0), "all_behav": R[:, 0, 1]}
    )
    return folder / "all.mat", {}


@layout
def yale_v73(folder):
    variables = {"all_mats": with_diagonal(Z, np.inf).transpose(1, 2, 0), "all_behav": R[:, :1, 1]}
    hdf5storage.savemat(str(folder / "all.mat"), variables, store_python_metadata=False)
    return folder / "all.mat", {}


@layout
def matlab_v73_each(folder):
    def write(path, matrix):
        hdf5storage.savemat(str(path), {"fc": matrix}, store_python_metadata=False)

    return write_each(folder, "{}_fc.mat", R, write), {}


@layout
def matlab_cell_for_each_subject(folder):
    each = np.empty(len(R), object)
    each[:] = list(R)
    scipy.io.savemat(folder / "all.mat", {"fc": each, "subjects": cells(IDS)})
    return folder / "all.mat", {}


@layout
def matlab_sparse_in_a_struct(folder):
    def write(path, matrix):
        scipy.io.savemat(path, {"result": {"fc": scipy.sparse.csc_array(matrix), "tr": 2.0}})

    return write_each(folder, "{}/connectivity.mat", R, write, BARE_IDS), {}


@layout
def xcp_d(folder):
    stem = "{0}/func/{0}_task-rest_space-MNI152NLin6Asym_seg-Gordon_stat-"
    write_each(folder, stem + "pearsoncorrelation_relmat.tsv", R, relmat)
    write_each(folder, stem + "mean_timeseries.tsv", time_series())
    return folder, {}


@layout
def xcp_d_old_name(folder):
    name = "{}_task-rest_atlas-Gordon_measure-pearsoncorrelation_conmat.tsv"
    return write_each(folder, name, R, relmat) / "*_conmat.tsv", {}


@layout
def dpabi_folder(folder):
    kinds = {
        "ROISignals": time_series(),
        "ROICorrelation": R,
        "ROICorrelation_FisherZ": with_diagonal(Z, np.inf),
    }
    for kind, matrices in kinds.items():
        write_each(folder, kind + "_{}.txt", matrices, tabs)
        write_each(
            folder, kind + "_{}.mat", matrices, lambda p, m, k=kind: scipy.io.savemat(p, {k: m})
        )
    (folder / "ROI_OrderKey_sub-002.tsv").write_text("Order\tLabel in Mask\n1\t1\n")
    return folder, {}


@layout
def dpabi_text(folder):
    return dpabi_folder(folder)[0] / "ROICorrelation_FisherZ_*.txt", {}


@layout
def hcp(folder):
    inner = (
        folder / "netmats_3T_HCP1200_MSMAll_ICAd15_ts2" / "netmats" / "3T_HCP1200_MSMAll_d15_ts2"
    )
    inner.mkdir(parents=True)
    np.savetxt(inner / "netmats1.txt", Z[::-1].reshape(len(Z), -1))
    np.savetxt(inner / "netmats2.txt", Z[::-1].reshape(len(Z), -1) / 3)
    (folder / "subjectIDs.txt").write_text("\n".join(BARE_IDS[::-1]) + "\n")
    return folder, {}


@layout
def cifti(folder):
    def write(path, matrix):
        nibabel.save(cifti2.Cifti2Image(matrix, (parcels(), parcels())), path)

    return write_each(folder, "{}.pconn.nii", R, write), {}


@layout
def afni(folder):
    def write(path, matrix):
        heading = "# 12  # Number of network ROIs\n# 2  # Number of netcc matrices\n"
        names, numbers = (" \t".join(f"{n:>10}" for n in row) for row in (NODE_NAMES, range(12)))
        with path.open("w") as file:
            file.write(f"{heading}# WITH_ROI_LABELS\n{names}\n{numbers}\n")
            np.savetxt(file, matrix, delimiter="\t", header="CC")
            np.savetxt(file, matrix / 2, delimiter="\t", header="PC")

    return write_each(folder, "{}_000.netcc", R, write, BARE_IDS), {}


@layout
def lower_triangle(folder):
    return write_each(folder, "{}.npy", np.tril(R, -1)), {"measure": "r"}


@layout
def upper_triangle_above_empty_cells(folder):
    def write(path, matrix):
        pd.DataFrame(np.where(np.tri(NODES), np.nan, matrix)).to_csv(
            path, header=False, index=False
        )

    return write_each(folder, "{}.csv", Z, write), {}


@layout
def npy_each(folder):
    return write_each(folder, "fc{}.npy", R, ids=BARE_IDS), {}


@layout
def npy_stack(folder):
    np.save(folder / "all.npy", R)
    return folder / "all.npy", {}


@layout
def npy_subjects_last(folder):
    np.save(folder / "all.npy", np.ascontiguousarray(R[::-1].transpose(1, 2, 0)))
    (folder / "ids.txt").write_text("\n".join(["subject_id", *IDS[::-1]]))
    return folder / "all.npy", {"ids": folder / "ids.txt"}


@layout
def npy_fortran_order(folder):
    np.save(folder / "all.npy", np.asfortranarray(R))
    return folder / "all.npy", {}


@layout
def npz_with_ids(folder):
    np.savez_compressed(folder / "all.npz", matrices=R[::-1], ids=IDS[::-1], age=np.arange(7))
    return folder / "all.npz", {}


@layout
def npz_uncompressed(folder):
    np.savez(folder / "all.npz", ids=IDS[::-1], matrices=R[::-1])
    return folder / "all.npz", {}


@layout
def list_of_arrays(folder):
    return list(R[::-1]), {"ids": [int(subject) for subject in BARE_IDS[::-1]]}


@layout
def upper_vectors(folder):
    return R[:, *UPPER], {"edge_order": "upper", "measure": "r"}


@layout
def edges_by_subjects(folder):
    return EDGES.T, {"edge_order": "upper"}


@layout
def nilearn_vectors(folder):
    return sym_matrix_to_vec(Z, discard_diagonal=True), {"edge_order": "nilearn"}


@layout
def nilearn_vectors_with_their_diagonal(folder):
    return sym_matrix_to_vec(R), {"edge_order": "nilearn"}


@layout
def a_vector_for_each_subject(folder):
    return write_each(folder, "{}.txt", EDGES), {"edge_order": "upper"}


@layout
def table_of_vectors(folder):
    pd.DataFrame(EDGES, pd.Index(IDS, name="id")).add_prefix("e")[::-1].to_csv(folder / "all.csv")
    return folder / "all.csv", {"edge_order": "upper"}


@layout
def table_with_a_column_for_each_subject(folder):
    pd.DataFrame(EDGES.T, columns=IDS).iloc[:, ::-1].to_csv(folder / "all.csv", index=False)
    return folder / "all.csv", {"edge_order": "upper"}


@layout
def table_of_vectors_with_row_numbers_and_a_group(folder):
    table = pd.concat(
        [pd.DataFrame({"group": "HC", "id": IDS}), pd.DataFrame(EDGES).add_prefix("e")], axis=1
    )
    table[::-1].reset_index(drop=True).to_csv(folder / "all.csv")
    return folder / "all.csv", {"edge_order": "upper"}


@layout
def a_diagonal_left_empty(folder):
    return write_each(
        folder, "{}.csv", with_diagonal(Z, np.nan), lambda p, m: pd.DataFrame(m).to_csv(p)
    ), {}


@layout
def pandas_defaults(folder):
    return write_each(folder, "{}.csv", R, lambda path, m: pd.DataFrame(m).to_csv(path)), {}


@layout
def r_write_table(folder):
    def write(path, matrix):
        pd.DataFrame(matrix, NODE_NAMES, NODE_NAMES).to_csv(
            path, sep=" ", index_label=False, quoting=2
        )

    return write_each(folder, "{}.txt", R, write), {}


@layout
def quoted_names_that_hold_commas(folder):
    names = [f'Gyrus; "{name}", anterior division' for name in NODE_NAMES]
    return write_each(folder, "{}.csv", R, lambda p, m: pd.DataFrame(m, names, names).to_csv(p)), {}


@layout
def quoted_decimal_commas(folder):
    return write_each(folder, "{}.csv", R, lambda p, m: pd.DataFrame(m).to_csv(p, decimal=",")), {}


@layout
def names_last_and_other_text(folder):
    def write(path, matrix):
        table = pd.DataFrame(matrix, columns=NODE_NAMES).assign(Node=NODE_NAMES, Note="seen")
        table.set_axis(["visual"] * NODES).to_csv(path, index_label="Network")

    return write_each(folder, "{}.csv", R, write), {}


@layout
def german_excel(folder):
    def write(path, matrix):
        body = pd.DataFrame(matrix).to_csv(sep=";", decimal=",", header=False, index=False)
        path.write_text(f"Korrelationen für Ruhe;;\n;;\n{body}", "cp1252", newline="\r\n")

    return write_each(folder, "{}.CSV", R, write), {}
