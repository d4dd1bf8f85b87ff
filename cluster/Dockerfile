# Built by "make image", which compiles the binary and lays out the context.

# Any Debian image for the building machine's architecture. The result holds
# only the packages that rootfs.sh picks, not the rest of the base.
ARG BASE=debian:12-slim

FROM --platform=${BUILDPLATFORM} ${BASE} AS packages
ARG TARGETARCH
COPY rootfs.sh /
RUN sh /rootfs.sh "${TARGETARCH}" /rootfs

FROM scratch
LABEL org.opencontainers.image.title="Sluice" \
      org.opencontainers.image.description="A drop-in replacement for kube-proxy"
COPY --from=packages /rootfs /
COPY sluice /usr/local/bin/sluice
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
# kube-proxy's entrypoint, for pods that give only args.
ENTRYPOINT ["/go-runner"]
CMD ["/usr/local/bin/sluice"]
