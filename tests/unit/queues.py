from gpufence.ledger.waiters import Due


def advance(ledger, now):
    """Serves the queue, and lets each request that comes due pass its last check at once."""
    decisions = []
    while True:
        latest = ledger.advance(now, enforcing=True)
        decisions += (each for each in latest if not isinstance(each, Due))
        due = [each.waiter for each in latest if isinstance(each, Due)]
        if not due:
            return decisions
        for waiter in due:
            waiter.is_checked = True
