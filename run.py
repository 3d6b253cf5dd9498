"""`python run.py +experiment=resurface_more`; `--help` lists the experiments."""

from recall.cli import main

if __name__ == "__main__":
    main()
