from mm_rl.cli.main import main

main()
