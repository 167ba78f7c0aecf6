from marl_replay.cli import main

raise SystemExit(main())
