from shardplan.cli import main

main()
