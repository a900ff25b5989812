from ablations.cli.app import main

main()
