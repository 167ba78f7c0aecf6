"""The commands `train` and `watch`, which hand over to the examples."""

import argparse
import importlib

from marl_replay.common import number_between, whole_number
from marl_replay.examples import NAMES
from marl_replay.files import as_path

_EXAMPLES = {**NAMES, "custom_sampler": "a selector and a training loop of one's own; it takes no flags"}


def _example_name(text: str) -> str:
    return text.removesuffix(".py").replace("-", "_")


def add_commands(commands: "argparse._SubParsersAction") -> None:
    train = commands.add_parser(
        "train",
        help="train agents with one of the examples",
        usage="marl-replay train EXAMPLE [--env ENV] [FLAGS]",
        description="`marl-replay train EXAMPLE --help` shows an example's flags.",
        epilog="examples:\n" + "\n".join(f"  {name:16}{_EXAMPLES[name]}" for name in sorted(_EXAMPLES)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("example", type=_example_name, choices=sorted(_EXAMPLES), metavar="EXAMPLE")
    train.add_argument("flags", nargs=argparse.REMAINDER, help=argparse.SUPPRESS).required = False
    train.set_defaults(run=_train, shows_traceback=True)

    watch = commands.add_parser("watch", help="play the trained agents of a run")
    watch.add_argument("folder", type=as_path, metavar="RUN", help="the folder that `train` has saved")
    watch.add_argument("--out", type=as_path, metavar="FILE.gif", help="default: the environment's window")
    watch.add_argument("--episodes", type=int, default=3, metavar="N", help="default: 3")
    watch.add_argument("--seed", type=int, help="of the first episode; default: that of the run's evaluation")
    watch.add_argument("--steps", type=int, default=1000, metavar="N", help="cut an episode off here; default: 1000")
    watch.add_argument("--fps", type=float, help="steps a second; default: the environment's render_fps, or 10")
    watch.add_argument("--width", type=int, default=480, metavar="PIXELS", help="the most for a GIF; default: 480")
    watch.add_argument("--against-random", action="store_true", help="one trained agent among random ones, by turns")
    watch.set_defaults(run=_watch, shows_traceback=True)


def _train(args: argparse.Namespace) -> None:
    if args.flags and args.example not in NAMES:
        raise SystemExit(f"{args.example} takes no flags.")
    example = importlib.import_module(f"marl_replay.examples.{args.example}")
    if args.example in NAMES:  # The other one is a plain script, which has now run.
        from marl_replay.examples.common import read_args

        example.main(read_args(example.Args, args.flags, f"marl-replay train {args.example}"))


def _watch(args: argparse.Namespace) -> None:
    try:
        for flag in ("episodes", "steps", "width"):
            whole_number(f"--{flag}", getattr(args, flag), 1)
        whole_number("--seed", args.seed or 0, 0)
        if args.fps is not None:
            number_between("--fps", args.fps, 0.1, 1e6)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    from marl_replay.examples.common.watching import watch

    watch(args.folder, args.out, args.episodes, args.seed, args.steps, args.fps, args.width, args.against_random)
