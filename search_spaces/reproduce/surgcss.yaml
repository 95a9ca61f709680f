# The tables of Zhao et al. 2025 (doi 10.1016/j.media.2025.103728). Only task 13-1 is compared:
# the paper's other scores mix conventions. surg/search/paper_tables.py explains the fields.
recipe: surgcss
set: {incremental.method: ewf, blend.mode: class_aware, rebalance.dice: 0}
benchmark:
  name: the 18-class benchmark
  sources: [cholecseg8k, endovis2017, endovis2018, sar-rarp50]
  classes: 18
  values: {data.task: [13-1, null], data.class_order: [null], data.fold: [null]}

tables:
  1:
    title: incremental methods, with and without SurgCSS
    columns: &old_new_all {Old: miou_old, New: miou_new, All: miou}
    rows:
      Step-0 model:
        set: {incremental.method: ft, rebalance.enabled: false}
        after: base
        published: {Old: 61.29, New: 0.00, All: 45.16}
      FT:
        set: {incremental.method: ft, rebalance.enabled: false}
        published: {Old: 0.00, New: 17.67, All: 8.53}
      EWC:
        set: {incremental.method: ewc, rebalance.enabled: false}
        published: {Old: 0.00, New: 10.98, All: 5.30}
      LwF:
        set: {incremental.method: lwf, rebalance.enabled: false}
        published: {Old: 1.48, New: 21.82, All: 11.30}
      LwF-MC:
        set: {incremental.method: lwf_mc, rebalance.enabled: false}
        published: {Old: 0.32, New: 17.48, All: 9.05}
      ILT:
        set: {incremental.method: ilt, rebalance.enabled: false}
        published: {Old: 0.92, New: 21.70, All: 11.23}
      MiB:
        set: {incremental.method: mib, rebalance.enabled: false}
        published: {Old: 7.98, New: 25.21, All: 17.11}
      RCIL:
        set: {incremental.method: rcil, rebalance.enabled: false}
        published: {Old: 50.08, New: 4.86, All: 40.64}
      CAT-SD:
        set: {incremental.method: cat_sd, rebalance.enabled: false}
        published: {Old: 44.70, New: 6.29, All: 37.32}
      MBS:
        set: {incremental.method: mbs, rebalance.enabled: false}
        published: {Old: 30.85, New: 7.64, All: 24.40}
      NeST:
        set: {incremental.method: nest, rebalance.enabled: false}
        published: {Old: 29.61, New: 24.08, All: 28.08}
      PLOP:
        set: {incremental.method: plop, rebalance.enabled: false}
        published: {Old: 12.09, New: 19.69, All: 18.49}
      PLOP+SurgCSS:
        set: {incremental.method: plop}
        published: {Old: 52.50, New: 18.74, All: 45.99}
      EWF:
        set: {incremental.method: ewf, rebalance.enabled: false}
        published: {Old: 54.82, New: 5.12, All: 43.98}
      EWF+SurgCSS:
        set: {incremental.method: ewf}
        published: {Old: 62.37, New: 8.70, All: 50.13}
      Offline:
        set: {incremental.method: offline, rebalance.enabled: false}
        published: {Old: 58.00, New: 60.43, All: 60.77}

  2:
    title: mIoU by source dataset
    diagnose: true
    columns: {"*": source/*/miou}
    rows:
      PLOP:
        set: {incremental.method: plop, rebalance.enabled: false}
        published: {cholecseg8k: 55.65, endovis2017: 21.80, endovis2018: 24.15, sar-rarp50: 18.61}
      PLOP+SurgCSS:
        set: {incremental.method: plop}
        published: {cholecseg8k: 67.86, endovis2017: 60.84, endovis2018: 62.91, sar-rarp50: 23.82}
      EWF:
        set: {incremental.method: ewf, rebalance.enabled: false}
        published: {cholecseg8k: 76.46, endovis2017: 52.73, endovis2018: 56.82, sar-rarp50: 48.99}
      EWF+SurgCSS:
        set: {incremental.method: ewf}
        published: {cholecseg8k: 78.57, endovis2017: 55.36, endovis2018: 63.00, sar-rarp50: 50.84}
      Offline:
        set: {incremental.method: offline, rebalance.enabled: false}
        published: {cholecseg8k: 79.59, endovis2017: 59.10, endovis2018: 49.56, sar-rarp50: 58.76}

  3:
    title: components of SurgCSS
    columns:
      All: miou
      All on 13-5: {metric: miou, set: {data.task: 13-5}}
      All on 9-3: {metric: miou, set: {data.task: 9-3}}
      All on 17-1: {metric: miou, set: {data.task: 17-1}}
    rows:
      Incremental:
        set: {rebalance.enabled: false}
        published: {All: 43.98}
      +rebalance:
        set: &plain {blend.mode: random, rebalance.alpha: 0, rebalance.bce: false, fuse.mode: none}
        published: {All: 45.88}
      +CDL:
        set: &with_cdl {blend.mode: class_aware, rebalance.alpha: 1, rebalance.bce: true, fuse.mode: none}
        published: {All: 49.83}
      +DWF:
        set: {<<: *with_cdl, fuse.mode: weighted, fuse.top_k: 0.1, fuse.lambda: 0.01}
        published: {All: 50.13}

  4:
    title: separation of the classes in a t-SNE of their features
    diagnose: true
    columns: {DB: tsne_db, CH: tsne_ch, WCSS: tsne_wcss}
    rows:
      Without CDL:
        set: *plain
        published: {DB: 3.56, CH: 1.13, WCSS: 31445.56}
      With CDL:
        set: *with_cdl
        published: {DB: 2.13, CH: 3.02, WCSS: 11366.84}

  5:
    title: random and class-aware blending, by the number of samples
    set: {fuse.mode: none}
    columns: *old_new_all
    rows:
      100, random:
        set: {blend.samples: 100, blend.mode: random}
        published: {Old: 44.20, New: 2.64, All: 36.02}
      100, class-aware:
        set: {blend.samples: 100, blend.mode: class_aware}
        published: {Old: 46.65, New: 7.02, All: 38.78}
      300, random:
        set: {blend.samples: 300, blend.mode: random}
        published: {Old: 48.39, New: 5.43, All: 39.66}
      300, class-aware:
        set: {blend.samples: 300, blend.mode: class_aware}
        published: {Old: 49.38, New: 4.50, All: 40.09}
      500, random:
        set: {blend.samples: 500, blend.mode: random}
        published: {Old: 50.83, New: 7.69, All: 41.93}
      500, class-aware:
        set: {blend.samples: 500, blend.mode: class_aware}
        published: {Old: 58.77, New: 6.21, All: 46.97}
      1000, random:
        set: {blend.samples: 1000, blend.mode: random}
        published: {Old: 54.08, New: 7.33, All: 44.05}
      1000, class-aware:
        set: {blend.samples: 1000, blend.mode: class_aware}
        published: {Old: 62.02, New: 8.49, All: 49.83}

  6:
    title: sources of backgrounds
    columns: *old_new_all
    rows:
      Crop:
        set: {inpaint.source: crop}
        published: {Old: 56.10, New: 6.47, All: 45.21}
      DDPM:
        set: {inpaint.source: ddpm}
        published: {Old: 44.02, New: 5.79, All: 36.49}
      LDM:
        set: {inpaint.source: ldm}
        published: {Old: 62.37, New: 8.70, All: 50.13}

  7:
    title: quality of generated backgrounds
    set: {inpaint.score.enabled: true}
    # FID and IS of different networks are not comparable, so each network has its own columns.
    columns: {FID by *: backgrounds/fid/*, IS by *: backgrounds/is/*, PSNR: backgrounds/psnr}
    rows:
      DDPM:
        set: {inpaint.source: ddpm}
        published: {FID by inception_v3.tv_in1k: 266.77, IS by inception_v3.tv_in1k: 0.99, PSNR: 11.25}
      StyleGAN-XL:
        lacking: surg has no such generator.
        published: {FID by inception_v3.tv_in1k: 138.46, IS by inception_v3.tv_in1k: 1.09, PSNR: 12.16}
      FLUX.1-Fill-dev:
        lacking: surg has no such generator.
        published: {FID by inception_v3.tv_in1k: 158.60, IS by inception_v3.tv_in1k: 1.86, PSNR: 11.06}
      LDM:
        set: {inpaint.source: ldm}
        published: {FID by inception_v3.tv_in1k: 48.26, IS by inception_v3.tv_in1k: 1.30, PSNR: 12.40}

  8:
    title: weights of the losses
    set: {fuse.mode: none}
    columns: *old_new_all
    rows:
      α 1, β 0:
        set: {rebalance.alpha: 1, rebalance.beta: 0}
        published: {Old: 56.54, New: 7.76, All: 45.92}
      α 0, β 1:
        set: {rebalance.alpha: 0, rebalance.beta: 1}
        published: {Old: 61.33, New: 9.90, All: 49.65}
      α 1, β 1:
        set: {rebalance.alpha: 1, rebalance.beta: 1}
        published: {Old: 61.98, New: 8.74, All: 49.84}
      α 1, β 2:
        set: {rebalance.alpha: 1, rebalance.beta: 2}
        published: {Old: 59.98, New: 5.79, All: 47.74}
      α 2, β 1:
        set: {rebalance.alpha: 2, rebalance.beta: 1}
        published: {Old: 61.65, New: 7.82, All: 49.36}
      α 2, β 2:
        set: {rebalance.alpha: 2, rebalance.beta: 2}
        published: {Old: 57.22, New: 4.64, All: 45.48}

  9:
    title: weight fusion
    columns: *old_new_all
    rows:
      No fusion:
        set: {fuse.mode: none}
        published: {Old: 62.02, New: 8.49, All: 49.83}
      Replace, k 1%:
        set: {fuse.mode: replace, fuse.top_k: 0.01}
        published: {Old: 55.98, New: 9.31, All: 45.88}
      Replace, k 10%:
        set: {fuse.mode: replace, fuse.top_k: 0.1}
        published: {Old: 56.38, New: 5.87, All: 45.25}
      Replace, k 30%:
        set: {fuse.mode: replace, fuse.top_k: 0.3}
        published: {Old: 54.76, New: 5.32, All: 44.00}
      Replace, k 50%:
        set: {fuse.mode: replace, fuse.top_k: 0.5}
        published: {Old: 54.69, New: 5.05, All: 43.80}
      Weighted, k 10%, λ 0.01:
        set: {fuse.mode: weighted, fuse.top_k: 0.1, fuse.lambda: 0.01}
        published: {Old: 62.37, New: 8.70, All: 50.13}
      Weighted, k 10%, λ 0.1:
        set: {fuse.mode: weighted, fuse.top_k: 0.1, fuse.lambda: 0.1}
        published: {Old: 62.41, New: 8.13, All: 49.97}
      Weighted, k 10%, λ 0.3:
        set: {fuse.mode: weighted, fuse.top_k: 0.1, fuse.lambda: 0.3}
        published: {Old: 62.34, New: 8.11, All: 49.92}
      Weighted, k 30%, λ 0.05:
        set: {fuse.mode: weighted, fuse.top_k: 0.3, fuse.lambda: 0.05}
        published: {Old: 61.34, New: 7.94, All: 49.19}
      Weighted, k 50%, λ 0.1:
        set: {fuse.mode: weighted, fuse.top_k: 0.5, fuse.lambda: 0.1}
        published: {Old: 58.56, New: 7.16, All: 47.09}
