"""Stream: stages of workers that run until they are stopped.

A run's workers are first placed as one gang, and from then on replaced one by one. A new run is *incoming* until all
its workers have started, and gets no requests. Then it is *serving*, and the one before it is stopped. So a revision
that is broken, or fits nowhere, costs the one that serves nothing.
"""
