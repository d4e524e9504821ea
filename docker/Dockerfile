FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY alembic alembic
COPY service service
RUN python -m venv --without-pip /opt/monteq \
    && pip --python /opt/monteq/bin/python install --no-cache-dir --constraint constraints.txt .

FROM python:3.14-slim
# Debian's default mode would make the home directory unreadable under `docker run --user`.
RUN useradd --uid 10001 --create-home --key HOME_MODE=0755 monteq
COPY --from=build /opt/monteq /opt/monteq
ENV PATH=/opt/monteq/bin:$PATH \
    NUMBA_CACHE_DIR=/home/monteq/.numba \
    MONTEQ_HOST=0.0.0.0
USER 10001
WORKDIR /home/monteq
# Fill Numba's cache, so that a container on the same CPU model starts without compiling.
RUN python -c "from monteq.worker import jit_warmup; jit_warmup.warm_up_learning(); jit_warmup.warm_up_request_path()"
EXPOSE 8000
ENTRYPOINT ["monteq"]
CMD ["serve"]
