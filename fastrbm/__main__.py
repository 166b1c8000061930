from fastrbm.cli import main

raise SystemExit(main())
