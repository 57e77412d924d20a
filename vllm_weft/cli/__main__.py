from vllm_weft.cli import main

main()
