from vocab_ray.cli.main import main

main()
