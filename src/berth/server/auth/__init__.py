"""Who is calling and what they may do: tokens, certificates, and the encryption of Secrets."""
