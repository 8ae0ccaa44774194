"""The environment variables by which a launcher tells a process its rank. Imports no torch."""


def rank_variables(rank: int, ranks: int, per_node: int) -> dict[str, str]:
    """The variables that torchrun sets, plus one dry card for each rank of the node."""
    numbers = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": rank % per_node,
        "GROUP_RANK": rank // per_node,
        "WORLD_SIZE": ranks,
        "ROLE_WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_WORLD_SIZE": -(-ranks // per_node),
        "HARNESS_DRY_COUNT": per_node,
    }
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # which nobody opens
    return rendezvous | {name: str(number) for name, number in numbers.items()}
