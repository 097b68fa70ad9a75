"""One job over several processes, on this machine or on a Ray cluster.

Note [The coordinator decodes nothing]: the process that was started owns the ledger, the queue and
the summary, and never opens a video or a model, so no codec or driver can bring it down. Workers
write their own sources' results. Whatever a worker has not had entered in the ledger is done again
by another, exactly as after a crash of a job in one process.
"""
