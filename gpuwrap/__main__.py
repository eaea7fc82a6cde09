from gpuwrap.cli import main

raise SystemExit(main())
