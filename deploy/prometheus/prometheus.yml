global:
  scrape_interval: 15s

scrape_configs:
  - job_name: tutti
    authorization:
      # Holds any API key. The path is relative to this file.
      credentials_file: tutti-api-key
    static_configs:
      # Each coordinator, never their load balancer: each counts only its own requests.
      - targets: ["coordinator:8000"]
