from vllm_ascend_kv.cli import main

main()
