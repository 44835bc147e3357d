"""Routes' certificates: from the cluster's CA, from Secrets, and by ACME."""
