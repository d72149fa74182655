FROM lossd
COPY acme_losses.py /plugins/
ENV PYTHONPATH=/plugins LOSSD_PLUGINS=acme_losses
