from kernmill._cli import main

raise SystemExit(main())
