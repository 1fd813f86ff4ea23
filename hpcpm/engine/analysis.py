"""Declaring an analysis, and what every one shares: its fingerprint, resuming and extending."""

import inspect
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from distributed import Client

from hpcpm.calls import Call, Options, Parameters
from hpcpm.console import logger, silenced, warn
from hpcpm.engine.block_runner import one_thread_each
from hpcpm.engine.cluster import active_client, private_folder
from hpcpm.engine.run import Rehearsal as Rehearsal
from hpcpm.engine.run import Run as Run
from hpcpm.errors import InputError, OlderMethodWarning, RunError, telling_of_a_full_disk
from hpcpm.options import NO_EFFECT, Estimate, Formerly, Settings
from hpcpm.store.fingerprints import Fingerprint, Standing
from hpcpm.store.folders import is_whole
from hpcpm.store.frames import stored_tables
from hpcpm.store.reading import absolute, open_result, read_label
from hpcpm.store.replacing import EXTENSION, remove_replaced
from hpcpm.store.results import (
    PassingStore,
    adopt_extension,
    as_if_stored,
    claim_result,
    forget_other_extension,
)
from hpcpm.version import __version__

Tabulate = Callable[[xr.DataTree], dict[str, pd.DataFrame]]
_LIBRARIES = ("numpy", "scipy", "numba", "xarray", "zarr", "dask", "distributed")


@dataclass(frozen=True)
class Analysis:
    """What the body of an analysis returns, once it has read and checked its data."""

    #: A digest of each thing that it read: data, models, earlier results.
    input_hashes: Mapping[str, str]
    estimate: Callable[[], Estimate]
    compute: Callable[[Run], xr.DataTree]
    #: Options that have no effect on this run, and so can't make it a different one.
    idle_options: Collection[str] = ()
    #: The oldest method version that gives this run the same numbers. By default today's.
    unchanged_since: int | None = None
    #: Options that the result keeps in another form than they were checked in.
    kept_as: Mapping[str, Any] = field(default_factory=dict)
    #: The CPU seconds that ``compute`` would take, from timing a little of it.
    rehearse: Callable[[Rehearsal], float] | None = None


def analysis(
    *,
    method_version: int,
    tables: Tabulate = stored_tables,
    check_options: Callable[[Options], None] | None = None,
) -> Callable[[Callable[Parameters, Analysis]], Callable[Parameters, xr.DataTree]]:
    """Declare an analysis, which takes ``out`` and ``client``. See ``calls.py`` for the rest.

    Raise ``method_version`` when the same options and data would give other numbers or other
    blocks. ``tables`` is for a result whose tables are computed from its arrays, not stored.
    """
    return lambda body: AnalysisCall(body, method_version, tables, check_options).as_function(
        xr.DataTree
    )


def variant_of(
    function: Any, name: str, summary: str, example: str, **defaults: Any
) -> Callable[..., xr.DataTree]:
    """An analysis under another name, with other defaults."""
    call: AnalysisCall = function.call
    declared = inspect.signature(call.body)

    @wraps(call.body)
    def body(**options: Any) -> Analysis:
        return call.body(**options)

    parameters = [
        each.replace(default=defaults.get(each.name, each.default))
        for each in declared.parameters.values()
    ]
    middle = (inspect.getdoc(call.body) or "").partition("\n\n")[2].partition(">>>")[0]
    body.__name__ = body.__qualname__ = name
    body.__doc__ = f"{summary}\n\n{middle}{example}\n"
    vars(body)["__signature__"] = declared.replace(parameters=parameters)
    variant = AnalysisCall(body, call.method_version, call.tables, call._check_options)
    return variant.as_function(xr.DataTree)


class AnalysisCall(Call):
    """An analysis, which runs on a cluster and can be resumed."""

    def __init__(
        self,
        body: Callable[..., Analysis],
        method_version: int,
        tables: Tabulate,
        check_options: Callable[[Options], None] | None,
    ) -> None:
        super().__init__(body, check_options)
        self.method_version, self.tables = method_version, tables
        #: Writes its report. ``reporting.page.page_for`` sets it.
        self.page: Callable[[Any], None] | None = None

    def check(self, options: Settings) -> Estimate:
        return self._outlook(options, self._prepared(options))[0]

    def estimate(self, options: Settings) -> Estimate:
        with tempfile.TemporaryDirectory(prefix="hpcpm-") as folder, ExitStack() as cleanup:
            rehearsal = Rehearsal(Path(folder), cleanup)
            began, prepared = rehearsal.now(), self._prepared(options)
            estimate, standing = self._outlook(options, prepared)
            seconds = rehearsal.now() - began
            if prepared.rehearse is None or standing in (Standing.FINISHED, Standing.OLDER_METHOD):
                return estimate
            if standing is Standing.EXTENSIBLE:
                rehearsal.earlier = open_result(dict(options)["out"], self.name)
            # What a part of the work has to say would mislead about the whole.
            with silenced(), one_thread_each():
                seconds += prepared.rehearse(rehearsal)
        compiler = rehearsal.compiler
        seconds += compiler.busy_seconds - compiler.compiling_seconds  # each run loads the code
        return replace(estimate, cpu_seconds=seconds, compiling_seconds=compiler.compiling_seconds)

    def _outlook(self, options: Settings, prepared: Analysis) -> tuple[Estimate, Standing | None]:
        out = dict(options)["out"]
        standing = out and self._fingerprint(options, prepared).standing(absolute(out))
        if standing is Standing.FINISHED:
            return Estimate("finished already"), standing
        if standing is Standing.OLDER_METHOD:
            return Estimate("finished already, by an older method"), standing
        whole = prepared.estimate()
        if standing is Standing.EXTENSIBLE:
            return replace(whole, work=f"extends a finished result, to {whole.work}"), standing
        return whole, standing

    def run(self, options: Settings) -> xr.DataTree:
        given, prepared = dict(options), self._prepared(options)
        fingerprint, client = self._fingerprint(options, prepared), active_client(given["client"])
        if given["out"] is not None:
            with telling_of_a_full_disk(out := absolute(given["out"])):
                return _finish_beside_rivals(out, fingerprint, prepared, client)
        with telling_of_a_full_disk("the temporary folder"), ExitStack() as cleanup:
            passing = PassingStore(cleanup.enter_context(private_folder(client)))
            tree = prepared.compute(Run(passing, client, cleanup))
        return as_if_stored(tree, fingerprint.label() | {"versions": _versions()})

    def _prepared(self, options: Settings) -> Analysis:
        """Run the body, which reads and checks the data.

        Today's defaults may refuse the data of a result that an older method finished. The body is
        then run with the former defaults, so that the result still comes back.
        """
        given = dict(options)
        try:
            return self.body(**given)
        except InputError:
            if given["out"] is None or not is_whole(out := absolute(given["out"])):
                raise
            former = {
                name: self._former_defaults[name]
                for name, value in self._as_kept(options).items()
                if name in self._defaults and value == self._defaults[name]
            }
            with suppress(InputError):
                prepared = self.body(**dict(self.parse(given | former)))
                if self._fingerprint(options, prepared).standing(out) is Standing.OLDER_METHOD:
                    return prepared
            raise

    def options_of(self, result: xr.DataTree) -> dict[str, Any]:
        """A result's options. One that it is too old to have takes the value in effect then."""
        return self.with_former_defaults(result.attrs["options"])

    def with_former_defaults(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {k: v for k, v in self._former_defaults.items() if k not in stored}

    def _fingerprint(self, options: Settings, prepared: Analysis) -> Fingerprint:
        return Fingerprint(
            kind=self.name,
            method_version=self.method_version,
            unchanged_since=prepared.unchanged_since or self.method_version,
            options=self._as_kept(options) | dict(prepared.kept_as),
            input_hashes=dict(prepared.input_hashes),
            idle_options=prepared.idle_options,
            defaults=self._defaults,
            former_defaults=self._former_defaults,
        )

    def _as_kept(self, options: Settings) -> dict[str, Any]:
        fingerprinted = {
            name
            for name, option in self.options.items()
            if not (option.is_path or Client in option.types or NO_EFFECT in option.marks)
        }
        return options.model_dump(mode="json", include=fingerprinted)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return self._as_kept(self.defaults())

    @cached_property
    def _former_defaults(self) -> dict[str, Any]:
        return self._defaults | {
            name: mark.value
            for name, option in self.options.items()
            for mark in option.marks
            if isinstance(mark, Formerly)
        }


def _finish_beside_rivals(
    out: Path, fingerprint: Fingerprint, prepared: Analysis, client: Client | None
) -> xr.DataTree:
    """Where no lock reaches, the same run on another host may finish first, and clear our files."""
    try:
        return _finish(out, fingerprint, prepared, client)
    except (OSError, InputError, RunError) as error:
        failure = error
    if is_whole(out / EXTENSION) or fingerprint.standing(out) is Standing.FINISHED:
        return _finish(out, fingerprint, prepared, client)
    raise failure


def _finish(
    out: Path, fingerprint: Fingerprint, prepared: Analysis, client: Client | None
) -> xr.DataTree:
    """The result in ``out``, computed from wherever the same run stopped."""
    if is_whole(out / EXTENSION):  # its run was killed at the last moment
        adopt_extension(out)
    remove_replaced(out)
    standing = fingerprint.standing(out)
    if standing is Standing.EXTENSIBLE:
        earlier = open_result(out, fingerprint.kind)
        logger.info(
            f"Extending {out} beyond {earlier.attrs['options']['permutations']:,} permutations."
        )
        forget_other_extension(out, fingerprint)
        result = _compute(out / EXTENSION, fingerprint, prepared, client, earlier)
        if adopt_extension(out):
            return result
        fingerprint.standing(out)  # refuses another run that went further
    if standing is Standing.OLDER_METHOD:
        warn(
            f"{out} was computed by an older version of the method, and is returned as it is. "
            "For today's numbers, choose another `out` or delete this one.",
            OlderMethodWarning,
        )
    return _compute(out, fingerprint, prepared, client)


def _compute(
    out: Path,
    fingerprint: Fingerprint,
    prepared: Analysis,
    client: Client | None,
    earlier: xr.DataTree | None = None,
) -> xr.DataTree:
    with ExitStack() as cleanup, claim_result(out, fingerprint, _versions()) as store:
        if store is None:
            logger.info(f"{out} is finished already.")
            return open_result(out, fingerprint.kind)
        if not store.finish(tree := prepared.compute(Run(store, client, cleanup, earlier))):
            return open_result(out, fingerprint.kind)
        # A run that was resumed keeps the options and versions that it began with.
        began = read_label(out)
        return as_if_stored(
            tree, {name: began[name] for name in (*fingerprint.label(), "versions")}
        )


@cache
def _versions() -> dict[str, str]:
    return {"hpcpm": __version__} | {library: version(library) for library in _LIBRARIES}
