from spill.cli import main

main()
