"""The `marl-replay` command: train, watch, record, import, inspect, export."""

import argparse
import contextlib
import json
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from marl_replay import __version__, examples
from marl_replay.cli import following, importing, play, plot, summary, training
from marl_replay.common import number_between
from marl_replay.environments import observations_outside_spaces
from marl_replay.export import to_minari
from marl_replay.files import as_path
from marl_replay.store import Store

_CLEAR_SCREEN = "\033[H\033[2J"
_SECONDS_OF_A_DAY = 86_400


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="marl-replay", description="Train and watch agents, and work with their replay stores.")
    parser.set_defaults(shows_traceback=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="{train,watch,record,import,inspect,export}")
    training.add_commands(commands)

    record = commands.add_parser("record", help="record random legal play into a checkpoint")
    record.add_argument(
        "env", metavar="ENV", help="an id of PettingZoo or Gymnasium, such as mpe/simple_spread-v4, or module:callable"
    )
    record.add_argument(
        "--steps", type=int, required=True, metavar="N", help="steps to record; in turn-based games, moves"
    )
    record.add_argument("--out", type=as_path, required=True, metavar="DIR", help="the checkpoint to write")
    record.add_argument("--seed", type=int, default=0, help="default: 0")
    record.add_argument("--state", action="store_true", help="record the global state too")
    record.add_argument("--api", choices=["parallel", "aec"], help="default: parallel, if the environment has it")
    record.add_argument("--env-kwargs", default="{}", metavar="JSON", help="arguments of the environment")
    record.add_argument("--agents", nargs="+", metavar="NAME", help="the agents to record, or the names of a Tuple's")
    record.add_argument(
        "--turn-based", action="store_true", help="a parallel environment's agents act at different times"
    )
    record.set_defaults(run=_record)

    dataset = commands.add_parser("import", help="read a dataset into a checkpoint")
    dataset.add_argument(
        "path", metavar="PATH", help="a vault, a Minari dataset's folder or id, or a .hdf5 or .npz file"
    )
    dataset.add_argument("--out", type=as_path, required=True, metavar="DIR", help="the checkpoint to write")
    dataset.add_argument("--on-disk", action="store_true", help="write a store on disk, for data larger than memory")
    dataset.add_argument("--uid", help="which part of a vault, if it has several")
    dataset.add_argument("--agents", nargs="+", metavar="NAME", help="the names along the arrays' second axis")
    dataset.add_argument("--actions", type=int, metavar="N", help="actions are discrete, from 0 to N-1")
    dataset.add_argument(
        "--array",
        action="append",
        metavar="ARGUMENT=NAME",
        help="the file's array for an argument of Store.from_arrays, as in terminated=dones; no NAME for none",
    )
    dataset.add_argument("--turn-based", action="store_const", const=True, help="the agents take turns")
    dataset.set_defaults(run=_import)

    inspect = commands.add_parser("inspect", help="summarise a store, agent by agent")
    inspect.add_argument("directory", type=_store_folder, metavar="DIR", help="a checkpoint, store on disk, or run")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument("--plot", type=as_path, metavar="FILE.png", help="also draw returns, lengths and actions")
    inspect.add_argument("--follow", action="store_true", help="show it again whenever it has changed, until Ctrl-C")
    inspect.add_argument("--interval", type=float, default=1, metavar="SECONDS", help="between looks; default: 1")
    inspect.set_defaults(run=_inspect)

    export = commands.add_parser("export", help="write whole episodes as Minari datasets, one per agent")
    export.add_argument("directory", type=_store_folder, metavar="DIR", help="a checkpoint, store on disk, or run")
    export.add_argument("--name", required=True, help="the datasets become NAME/<agent>-v0")
    export.add_argument("--dataset-version", type=int, default=0, metavar="V", help="default: 0")
    export.add_argument("--out", type=as_path, metavar="FOLDER", help="default: Minari's own folder")
    export.set_defaults(run=_export)
    return parser


def _record(args: argparse.Namespace) -> None:
    recording = {"state": args.state, "agents": args.agents} | ({"turn_based": True} if args.turn_based else {})
    store = play.record_to(args.out, args.env, args.steps, args.seed, args.api, args.env_kwargs, **recording)
    _report_saved(store, args.out)
    for sentence in observations_outside_spaces(store):
        print(f"Warning: {sentence}", file=sys.stderr)


def _import(args: argparse.Namespace) -> None:
    flags = {name: getattr(args, name) for name in ("uid", "agents", "actions", "array", "turn_based")}
    given = {name: value for name, value in flags.items() if value is not None}
    with importing.import_to(args.out, args.path, args.on_disk, given) as store:
        _report_saved(store, args.out)


def _report_saved(store: Store, out: Path) -> None:
    print(f"Saved {len(store):,} steps of {len(store.agents)} agent{'s' * (len(store.agents) > 1)} to {out}.")


def _inspect(args: argparse.Namespace) -> None:
    if args.plot:
        plot.check_file(args.plot)
    interval = number_between("--interval", args.interval, 0, _SECONDS_OF_A_DAY)
    for store in following.versions(args.directory, interval) if args.follow else [following.opened(args.directory)]:
        lives = summary.lives_of(store)
        facts = summary.summarise(store, lives)
        if args.plot:
            plot.figure_of(store, lives).savefig(args.plot)
        if args.json:
            print(json.dumps(facts, indent=None if args.follow else 2), flush=True)
        elif args.follow:
            print(f"{_CLEAR_SCREEN * sys.stdout.isatty()}{summary.as_text(facts)}\n", flush=True)
        else:
            print(summary.as_text(facts))


def _export(args: argparse.Namespace) -> None:
    if folder := args.out or os.environ.get("MINARI_DATASETS_PATH"):
        os.environ["MINARI_DATASETS_PATH"] = str(as_path(folder))  # Minari cannot write to a relative one.
    with following.opened(args.directory) as store:
        for dataset in to_minari(store, args.name, version=args.dataset_version).values():
            print(f"{dataset.id}: {dataset.total_episodes:,} episodes, {dataset.total_steps:,} steps")


def _in_one_line(error: Exception) -> str:
    """An error from other code than this package's comes with its kind and its place."""
    text = " ".join(str(error).split())
    place = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, OSError) or Path(place.filename).is_relative_to(Path(__file__).parents[1]):
        return text or repr(error)
    return f"{type(error).__name__} in {place.filename}, line {place.lineno}: {text}"


def _store_folder(text: str) -> Path:
    """Of a run of `train`, its store."""
    folder = as_path(text)
    return folder / examples.STORE if (folder / examples.CHECKPOINT).exists() else folder


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    with contextlib.suppress(AttributeError):  # Any name can be printed, whatever the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # An environment can raise anything.
        if args.shows_traceback:  # Whoever is writing that environment needs to see where.
            raise
        print(f"marl-replay: error: {_in_one_line(error)}", file=sys.stderr)
        return 1
    return 0
