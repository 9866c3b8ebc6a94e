"""A worker's entry point."""

from tutti_proto.ipc import Parent

if __name__ == "__main__":
    parent = Parent()

    from runner.node.worker import main

    main(parent)
