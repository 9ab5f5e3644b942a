from labutils.commands.cli import main

raise SystemExit(main())
