"""Finding the rest of an overflow chain whose pointer was zeroed."""

from collections import Counter, defaultdict

from maintd.sqlite.pages.btree import u32
from maintd.sqlite.pages.survey import Survey


def splice_chains(survey: Survey) -> None:
    """Join each cut chain to a loose one of exactly the missing length, where only one can be meant."""
    cuts = [(tree, last, missing) for tree in survey.trees for last, missing in tree.cut_chains]
    if not cuts:
        return
    loose = _loose_chains(survey)
    wanted = Counter(missing for _, _, missing in cuts)
    # A lost leaf leaves loose chains too, and so does a lost part of the free list.
    no_other_cause = not (survey.free_pages_unknown or any(tree.holes for tree in survey.trees))
    for tree, last, missing in cuts:
        chains = loose[missing]
        chain = next((chain for chain in chains if chain[0] == last + 1), None)
        if chain is None and no_other_cause and len(chains) == wanted[missing] == 1:
            chain = chains[0]
        if chain and not any(map(survey.owner, chain)):
            survey.splices[last] = chain[0]
            for number in chain:
                survey.owners[number] = tree.id


def _loose_chains(survey: Survey) -> dict[int, list[list[int]]]:
    """Chains that no cell leads to, by length."""
    following: dict[int, int] = {}
    reached: set[int] = set()
    for number in survey.unowned():
        if page := survey.image.page(number):
            reached.update(cell[4] for cell in page.cells)
        elif any(data := survey.image.data(number)):
            following[number] = u32(data, 0)
    reached.update(following.values())

    chains = defaultdict(list)
    for number in [head for head in following if head not in reached]:
        chain = []
        while number in following:
            chain.append(number)
            number = following.pop(number)
        if not number:
            chains[len(chain)].append(chain)
    return chains
