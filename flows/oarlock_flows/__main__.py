from oarlock_flows.cli import main

main()
